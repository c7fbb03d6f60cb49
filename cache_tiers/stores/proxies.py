"""Which proxy a URL goes through. The variables are read as Go reads them, so what serves containerd serves casfs."""

import functools
import ipaddress
import os
import re
from urllib.parse import urlsplit

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address
_PORTS = {"http": 80, "https": 443}


class Proxies:
    """The proxy settings, read from the environment once."""

    def __init__(self) -> None:
        fallback = _variable("all_proxy")  # Go ignores it, but casfs has always read it.
        self._proxies = {scheme: proxy for scheme in _PORTS if (proxy := _variable(f"{scheme}_proxy") or fallback)}
        self._exempt = [entry.strip() for entry in _variable("no_proxy").lower().split(",")]
        self._is_direct = functools.lru_cache(256)(self._is_exempt)

    def for_url(self, url: str) -> str | None:
        if not self._proxies:
            return None
        parts = urlsplit(url)
        proxy = self._proxies.get(parts.scheme)
        if not proxy or self._is_direct(parts.hostname or "", parts.port or _PORTS[parts.scheme]):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"

    def _is_exempt(self, host: str, port: int) -> bool:
        return is_loopback(host) or any(_covers(entry, _address(host) or host, port) for entry in self._exempt if entry)


def is_loopback(host: str) -> bool:
    return host == "localhost" or bool((address := _address(host)) and address.is_loopback)


def _variable(name: str) -> str:
    return os.environ.get(name.upper()) or os.environ.get(name, "")


def _address(text: str) -> _Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _covers(entry: str, host: _Address | str, port: int) -> bool:
    """A name covers itself and the names below it; after `.` or `*.`, only those below. Nothing is looked up."""
    if entry == "*":
        return True
    if "/" in entry:
        try:
            return not isinstance(host, str) and host in ipaddress.ip_network(entry, strict=False)
        except ValueError:
            return False
    if with_port := re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([^:]*)", entry):
        if with_port[3] not in ("", str(port)):
            return False
        entry = with_port[1] or with_port[2]
    if not isinstance(host, str):
        return host == _address(entry)
    if entry.startswith(("*.", ".")):
        return host.endswith(entry.removeprefix("*"))
    return f".{host}".endswith(f".{entry}")
