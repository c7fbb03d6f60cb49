"""A pod of one container, started with the CRI calls that kubelet makes."""

import contextlib
import uuid

_NODE_NETWORK = {"namespace_options": {"network": "NODE"}}  # any other needs a CNI plugin


@contextlib.contextmanager
def pod(containerd, reference, user):
    """Give a function that runs a command in the container and returns what it prints."""

    def call(method, **fields):
        return containerd.call(f"RuntimeService.{method}", **fields)

    config = {
        "metadata": {"name": "test", "uid": uuid.uuid4().hex, "namespace": "default"},
        "linux": {"security_context": _NODE_NETWORK},
    }
    container = {
        "metadata": {"name": "app"},
        "image": {"image": reference},
        "linux": {"security_context": _NODE_NETWORK | {"run_as_username": user}},
    }
    pod_id = call("RunPodSandbox", config=config).id
    try:
        container_id = call("CreateContainer", pod_sandbox_id=pod_id, config=container, sandbox_config=config).id
        call("StartContainer", id=container_id)
        yield lambda *command: call("ExecSync", container_id=container_id, cmd=command).stdout.decode()
    finally:
        call("RemovePodSandbox", id=pod_id)
