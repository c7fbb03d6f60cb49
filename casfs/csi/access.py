"""Which names of the store a pod may mount. No registry stands behind a volume, so the pod's namespace decides."""

import contextlib
import re

from cache_tiers.errors import Damaged, Denied, Error, NotFound
from cache_tiers.stores.base import Store
from indexer.format.names import EVENT, ImageRef, load_name, quote_name
from indexer.format.signatures import load_signed
from indexer.sources.reference import DOCKER_HUB

_EVERY_NAMESPACE = "*"
_GRANT = re.compile(r"(\*|[a-z0-9][a-z0-9-]*)=(\w[\w.:-]*(?:/\w[\w.-]*)*)/?", re.ASCII)


class Access:
    def __init__(self, grants: str | None) -> None:
        """`grants` is the text of `--csi-allow`."""
        self._grants = [(_EVERY_NAMESPACE, "public")]
        for text in re.sub(r"\s*=\s*", "=", grants or "").replace(",", " ").split():
            if not (grant := _GRANT.fullmatch(text)):
                raise Error(f"{text[:100]!r} in --csi-allow is not NAMESPACE=NAME: write team-a=shared/, or *=models/")
            self._grants.append((grant[1], grant[2]))

    def is_granted(self, namespace: str, name: str) -> bool:
        return any(f"{name}/".startswith(f"{root}/") for root in self._roots(namespace))

    def check(self, namespace: str, name: str) -> None:
        """Raise unless `name` lies under the namespace's own name, or is or lies under one that was granted."""
        if not (name.startswith(f"{namespace}/") or self.is_granted(namespace, name)):
            roots = dict.fromkeys(f"{root}/" for root in [namespace, *self._roots(namespace)])
            raise Denied(
                f"a pod in the namespace {namespace} may not mount {name}, only names under {', '.join(roots)}: "
                "give the image such a name with `casfs tag`, or grant this one in the chart's csi.allow"
            )

    def _roots(self, namespace: str) -> list[str]:
        return [root for who, root in self._grants if who in (namespace, _EVERY_NAMESPACE)]


def check_in_store(store: Store, ref: ImageRef, granted: bool) -> None:
    """Raise unless the store confirms that the pod may have this image.

    Without a grant, the name begins with the pod's namespace. But `acme/app` is also the default name of Docker Hub's
    and Hugging Face's `acme/app`, and of a saved image, whose owner need not be the namespace `acme`.
    """
    if granted and ref.digest is None:
        return
    sources, namespace = _sources(store, ref), ref.name.partition("/")[0]
    namesakes = f"{DOCKER_HUB}/{namespace}/", f"hf:{namespace}/"
    for source in [] if granted else sources:
        if not source or source.lower().startswith(namesakes):
            origin = source.partition("@")[0] or "a saved image, or by casfs 0.1.0"
            raise Denied(
                f"{ref} was indexed from {origin}, so its name does not show that it is the namespace {namespace}'s: "
                f"if it is, add {ref.name} to csi.allow.{namespace} in the chart"
            )


def _sources(store: Store, ref: ImageRef) -> list[str]:
    """A digest opens any image of the store, whatever name stands before it. So a tag must have pointed to it."""
    try:
        head = load_name(store, ref._replace(digest=None))
        if platforms := [platform for platform, digest in head.platforms.items() if ref.digest in (None, digest)]:
            return [head.sources.get(platform, "") for platform in platforms]
    except NotFound:
        if ref.digest is None:
            raise
    for key in sorted((found.key for found in store.list(f"history/{quote_name(ref.name)}/")), reverse=True):
        with contextlib.suppress(NotFound, Damaged):
            if (event := load_signed(store, EVENT, key, key)).digest == ref.digest:
                return [event.source]
    raise Denied(f"no tag of {ref.name} has pointed to the image {ref}: `casfs history {ref.name}` lists those")
