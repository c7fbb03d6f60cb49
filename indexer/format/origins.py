"""Origins: the repositories that hold a stack of layers. Whoever may pull from one of them may read those layers."""

from collections.abc import Iterable

import msgspec

_MOST_DIGESTS = 64


class Origin(msgspec.Struct, frozen=True, omit_defaults=True):
    repository: str
    """`HOST/PATH`, spelled in full."""
    blobs: tuple[str, ...] = ()
    """The digests under which the repository holds the stack's top layer."""
    manifests: tuple[str, ...] = ()
    """The repository's manifests that have exactly these layers, the newest last."""
    allowed: bool = False
    """The user named the repository. An image's digests change when it is pushed, so any manifest there counts."""

    def has(self, manifest: str | None, blob: str | None) -> bool:
        return self.allowed or manifest in self.manifests or blob in self.blobs


def merge_origins(origins: Iterable[Origin]) -> tuple[Origin, ...]:
    """Return one origin for each repository."""
    merged: dict[str, Origin] = {}
    for new in origins:
        old = merged.get(new.repository, new)
        merged[new.repository] = Origin(
            new.repository,
            _newest(old.blobs + new.blobs),
            _newest(old.manifests + new.manifests),
            old.allowed or new.allowed,
        )
    return tuple(merged[repository] for repository in sorted(merged))


def _newest(digests: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(digests))[-_MOST_DIGESTS:]
