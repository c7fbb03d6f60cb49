"""An adapter for `requests` that reads the proxy variables as the stores do."""

from typing import Any

import requests
from requests.adapters import HTTPAdapter

from cache_tiers.stores.proxies import Proxies

_IDLE_CONNECTIONS = 160


class ProxyAdapter(HTTPAdapter):
    """Chooses the proxy for each request, since a redirect may lead to a host for which the choice differs."""

    def __init__(self) -> None:
        super().__init__(pool_maxsize=_IDLE_CONNECTIONS)
        self._proxies = Proxies()

    def send(self, request: requests.PreparedRequest, *args: Any, **options: Any) -> requests.Response:
        options["proxies"] = {"all": proxy} if (proxy := self._proxies.for_url(str(request.url))) else {}
        return super().send(request, *args, **options)
