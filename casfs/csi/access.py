"""Which names of the store a pod may mount. No registry stands behind a volume, so the pod's namespace decides."""

import re

from cache_tiers.errors import Denied, Error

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

    def check(self, namespace: str, name: str) -> None:
        """Raise unless `name` lies under the namespace's own name, or is or lies under one that was granted."""
        granted = [root for who, root in self._grants if who in (namespace, _EVERY_NAMESPACE)]
        roots = dict.fromkeys(f"{root}/" for root in [namespace, *granted])
        if not (name.startswith(tuple(roots)) or name in granted):
            raise Denied(
                f"a pod in the namespace {namespace} may not mount {name}, only names under {', '.join(roots)}: "
                "give the image such a name with `casfs tag`, or grant this one in the chart's csi.allow"
            )
