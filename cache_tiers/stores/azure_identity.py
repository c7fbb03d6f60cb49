"""Tokens for Azure Storage from Microsoft Entra ID.

The source is chosen here, since `DefaultAzureCredential` gives the machine's identity one second to answer, and then
reports no credentials.
"""

import contextlib
import logging
import re
import shutil
from typing import Any

from azure.core.exceptions import AzureError, ServiceRequestError, ServiceResponseError
from azure.identity import (
    AzureCliCredential,
    CredentialUnavailableError,
    EnvironmentCredential,
    ManagedIdentityCredential,
    WorkloadIdentityCredential,
)

from cache_tiers.errors import Denied, Error, Unavailable, Unreachable, causes
from cache_tiers.stores.cloud import setting
from cache_tiers.stores.tokens import Token

_SCOPE = "https://storage.azure.com/.default"

# Without a handler, Python would print each failure a second time, at length.
logging.getLogger("azure").addHandler(logging.NullHandler())
logging.getLogger("msal").addHandler(logging.NullHandler())


def fetch_token(store_url: str) -> Token:
    statuses: list[int] = []
    options: dict[str, Any] = {"retry_total": 0, "connection_timeout": 5, "read_timeout": 15}
    # The library's errors do not always carry the answer that caused them.
    options["raw_response_hook"] = lambda answer: statuses.append(answer.http_response.status_code)
    try:
        if setting("AZURE_CLIENT_SECRET", "AZURE_CLIENT_CERTIFICATE_PATH"):
            return _token(EnvironmentCredential(**options))
        if setting("AZURE_FEDERATED_TOKEN_FILE"):
            return _token(WorkloadIdentityCredential(**options))
        if shutil.which("az") and not setting("AZURE_CLIENT_ID"):
            with contextlib.suppress(CredentialUnavailableError):  # Nobody has logged in.
                return _token(AzureCliCredential(process_timeout=30))
        return _token(ManagedIdentityCredential(client_id=setting("AZURE_CLIENT_ID") or None, **options))
    except (AzureError, ValueError, OSError) as error:
        raise _failure(error, statuses[-1] if statuses else 0, store_url) from None


def _token(credential: Any) -> Token:
    with credential:
        token = credential.get_token(_SCOPE)
    return Token({"Authorization": f"Bearer {token.token}"}, token.expires_on)


def _failure(error: Exception, status: int, store_url: str) -> Error:
    problem = f"cannot get credentials for the store {store_url}"
    advice = "outside Azure, run `az login` or set AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN"
    if any(isinstance(each, ServiceRequestError | ServiceResponseError) for each in causes(error)):
        return Unreachable(f"{problem}: the identity service did not answer; {advice}")
    # The machine's identity service answers 404 and 410 while it is being updated.
    if status in (404, 408, 410, 429) or status >= 500:
        return (Unreachable if status == 404 else Unavailable)(f"{problem}: the identity service answered {status}")
    reason = re.split(r"[\r\n]|To mitigate", str(error))[0].strip()
    return Denied(f"{problem}: {reason[:300]}")
