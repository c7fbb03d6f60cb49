"""A pod of one container, started with the CRI calls that kubelet makes."""

import contextlib
import uuid

from casfs.snapshotter.protos import define

_NODE_NETWORK = {"network": 2}  # any other needs a CNI plugin

messages = define(
    {
        "Text": {"value": (1, "string")},
        "Namespaces": {"network": (1, "int32")},
        "PodMetadata": {"name": (1, "string"), "uid": (2, "string"), "namespace": (3, "string")},
        "PodSecurity": {"namespaces": (1, "Namespaces")},
        "PodLinux": {"security": (2, "PodSecurity")},
        "Pod": {"metadata": (1, "PodMetadata"), "linux": (8, "PodLinux")},
        "Security": {"namespaces": (3, "Namespaces"), "user": (6, "string")},
        "Linux": {"security": (2, "Security")},
        "Container": {"name": (1, "Text"), "image": (2, "Text"), "linux": (15, "Linux")},
        "RunPodSandbox": {"pod": (1, "Pod")},
        "CreateContainer": {"pod_id": (1, "string"), "container": (2, "Container"), "pod": (3, "Pod")},
        "ExecSync": {"container_id": (1, "string"), "command": (2, "repeated string")},
    }
)


@contextlib.contextmanager
def pod(containerd, reference, user):
    """Give a function that runs a command in the container and returns what it prints."""

    def call(method, **fields):
        request = getattr(messages, method, messages.Text)(**fields)
        return containerd.call(f"RuntimeService/{method}", request, messages.Text).value

    config = {
        "metadata": {"name": "test", "uid": uuid.uuid4().hex, "namespace": "default"},
        "linux": {"security": {"namespaces": _NODE_NETWORK}},
    }
    container = {
        "name": {"value": "app"},
        "image": {"value": reference},
        "linux": {"security": {"namespaces": _NODE_NETWORK, "user": user}},
    }
    pod_id = call("RunPodSandbox", pod=config)
    try:
        container_id = call("CreateContainer", pod_id=pod_id, container=container, pod=config)
        call("StartContainer", value=container_id)
        yield lambda *command: call("ExecSync", container_id=container_id, command=command)
    finally:
        call("RemovePodSandbox", value=pod_id)
