"""Tokens for Google Cloud Storage from Application Default Credentials."""

import json
import logging
import os
import time
from datetime import UTC
from typing import Any

import google.auth
import requests
from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError
from google.auth.transport.requests import Request

from cache_tiers.errors import Denied, Error, Unavailable, Unreachable
from cache_tiers.stores.tokens import Token

_SCOPES = ["https://www.googleapis.com/auth/devstorage.read_write"]
_TIMEOUT = 15
_UNSTATED_LIFETIME = 3600

# Without a handler, Python would print each failure a second time, at length.
logging.getLogger("google.auth").addHandler(logging.NullHandler())


class _Session(requests.Session):
    """Notes how the last request went. The library's errors do not tell a refusal from an outage."""

    outage = ""

    def request(self, *args: Any, **options: Any) -> requests.Response:
        self.outage = "did not answer"
        options["timeout"] = min(options.get("timeout") or _TIMEOUT, _TIMEOUT)
        response = super().request(*args, **options)
        status = response.status_code
        self.outage = f"answered {status}" if status in (408, 429) or status >= 500 else ""
        return response


def _credentials(request: Request) -> Any:
    """The variable may hold a service account's key in place of a path, as a Kubernetes Secret gives it to a pod."""
    setting = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS", "").removeprefix("\ufeff").strip()
    if not setting.startswith("{"):
        return google.auth.default(_SCOPES, request)[0]
    from google.oauth2 import service_account

    kind: Any = service_account.Credentials
    return kind.from_service_account_info(json.loads(setting), scopes=_SCOPES)


def fetch_token(store_url: str) -> Token:
    """Credentials are looked up each time, so that a key file that was replaced is read again."""
    problem = f"cannot get credentials for the store {store_url}"
    advice = "outside Google Cloud, run `gcloud auth application-default login` or set GOOGLE_APPLICATION_CREDENTIALS"
    headers: dict[str, str] = {}
    with _Session() as session:
        try:
            request = Request(session)
            credentials = _credentials(request)
            credentials.refresh(request)
            credentials.apply(headers)
        except (GoogleAuthError, ValueError, OSError) as error:
            failure: Error = Denied(f"{problem}: {' '.join(str(error.args[0] if error.args else '').split())[:300]}")
            if session.outage and isinstance(error, DefaultCredentialsError):
                failure = Unreachable(f"{problem}: the metadata service {session.outage}; {advice}")
            elif session.outage:
                failure = Unavailable(f"{problem}: the identity service {session.outage}")
            raise failure from None
    expiry = credentials.expiry
    return Token(headers, expiry.replace(tzinfo=UTC).timestamp() if expiry else time.time() + _UNSTATED_LIFETIME)
