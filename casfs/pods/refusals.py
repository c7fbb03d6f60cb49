"""What about a pod rules out both saving and restoring it."""

from pathlib import Path

from casfs.pods.bundle import Bundle


def find_refusal(bundle: Bundle) -> str | None:
    namespaces, spec = bundle.namespaces, bundle.spec
    refusals = {
        "uses the host's network": not _is_sandboxs(namespaces, "network"),
        "has a user namespace": "user" in namespaces,
        "shares its process namespace": namespaces.get("pid") != "",
        "uses the host's IPC namespace": not _is_sandboxs(namespaces, "ipc"),
        "has a terminal": spec["process"].get("terminal"),
        "has an SELinux label": spec["process"].get("selinuxLabel"),
    }
    return next((f"a pod that {what} can have no checkpoint" for what, holds in refusals.items() if holds), None)


def _is_sandboxs(namespaces: dict[str, str], kind: str) -> bool:
    """containerd names the sandbox's namespace even if that is the host's, which is also ours."""
    own = Path("/proc/self/ns", kind.removesuffix("work"))
    return bool(namespaces.get(kind)) and not own.samefile(namespaces[kind])
