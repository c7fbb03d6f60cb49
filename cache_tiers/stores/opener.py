"""Opens the store that `--store` names. A backend's libraries are imported only when a URL needs them."""

from urllib.parse import unquote

from cache_tiers.errors import Error
from cache_tiers.stores.base import Store
from cache_tiers.stores.directory import DirectoryStore


def open_store(url: str, *, retry: bool = True) -> Store:
    """Touches neither the disk nor the network. Without `retry`, each call makes one attempt."""
    store = _backend(url)
    if not retry:
        return store
    from cache_tiers.stores.retrying import RetryingStore

    return RetryingStore(store)


def preload() -> None:
    """Do ahead of time whatever a first request to S3 needs, short of the network."""
    from cache_tiers.stores import s3, s3_client  # noqa: F401

    s3_client.preload()


def _backend(url: str) -> Store:
    scheme, separator, rest = url.partition("://")
    if not separator:
        if url.lower().startswith(("s3:/", "az:/", "gs:/", "http:/", "https:/")):
            raise Error(f"the store's URL lacks a slash: begin it with {url.partition(':')[0]}://")
        return DirectoryStore(url)
    match scheme.lower():
        case "file" if rest.startswith("/"):
            return DirectoryStore(unquote(rest))
        case "s3":
            from cache_tiers.stores.s3 import S3Store

            return S3Store(url)
        case "az":
            from cache_tiers.stores.azure import AzureStore

            return AzureStore(url)
        case "gs":
            from cache_tiers.stores.gcs import GcsStore

            return GcsStore(url)
        case "http" | "https":
            from cache_tiers.stores.http import HttpStore

            return HttpStore(url)
    raise Error(f"cannot open a store at {scheme}://...: give a directory, or an s3://, az://, gs:// or http(s) URL")
