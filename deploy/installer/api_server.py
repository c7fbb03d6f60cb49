"""Requests to Kubernetes, as the service account of the installer's pod."""

import os
from pathlib import Path
from typing import Any

import requests

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def in_pod() -> bool:
    return bool(os.environ.get("KUBERNETES_SERVICE_HOST"))


def request(method: str, path: str, body: object = None) -> Any:
    """`path` is below /api/v1. A PATCH is a merge patch."""
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}", "") for part in ("HOST", "PORT"))
    url = f"https://{f'[{host}]' if ':' in host else host}:{port}/api/v1/{path}"
    kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"Authorization": f"Bearer {(ACCOUNT / 'token').read_text()}", "Content-Type": kind}
    reply = requests.request(method, url, json=body, headers=headers, verify=str(ACCOUNT / "ca.crt"), timeout=10)
    reply.raise_for_status()
    return reply.json()
