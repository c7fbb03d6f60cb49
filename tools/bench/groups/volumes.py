"""A pod that gets its model as a CSI volume, against the same pod with an init container that downloads it."""

import contextlib
import functools
import shutil
import time
import uuid
from collections.abc import Iterator
from typing import Any

from tools import servers
from tools.bench.downloads import STORE, Folder, fill_page_cache, s5cmd_script, sharded_model, store_directory
from tools.bench.groups.kubernetes import Site, pod_site
from tools.bench.groups.weights import LOAD, LOADER, with_profile
from tools.bench.jobs import job
from tools.bench.links import FAST, REFERENCE, StoreLink
from tools.bench.node import Node, empty_node
from tools.bench.results import Result
from tools.bench.rig import Rig, note
from tools.cluster import add_csi_driver, csi_options, csi_volume
from tools.namespace import network_of

# The pod shares our clock.
_COMMAND = (*LOAD[:-1], f"{LOAD[-1]}\nimport time; print(time.time())")
_MOUNT = {"name": "model", "mountPath": "/mnt"}


def _with_init_container(site: Site, model: Folder, link: StoreLink) -> dict[str, Any]:
    """It runs in the program's own image, so that it costs no pull, and that image's profile arrives meanwhile."""
    script = site.containerd.directory / "s5cmd.txt"
    script.write_text(s5cmd_script(model, "/mnt"))
    files = {"s5cmd": shutil.which("s5cmd"), "script": script, "bundle": link.bundle}
    init = {
        "name": "download",
        "image": site.reference,
        "command": ["/s5cmd", "--endpoint-url", link.url, "run", "/script"],
        "env": [{"name": name, "value": text.replace(str(link.bundle), "/bundle")} for name, text in link.env.items()],
        "volumeMounts": [_MOUNT, *({"name": name, "mountPath": f"/{name}", "readOnly": True} for name in files)],
    }
    from_host = [{"name": name, "hostPath": {"path": str(path)}} for name, path in files.items()]
    return {"initContainers": [init], "volumes": [{"name": "model", "emptyDir": {}}, *from_host]}


def _first_answer(site: Site, model: Folder, link: StoreLink, spec: dict[str, Any]) -> tuple[str, float]:
    """Return the sum of the weights, and the seconds from creating the pod on an empty node."""
    directory = site.containerd.directory

    @contextlib.contextmanager
    def new_node(*options: str) -> Iterator[Node]:
        options += (*csi_options(directory), f"--csi-allow=default={model.image}")
        with network_of(site.network), empty_node(site.rig, STORE, *options, link=link) as node:
            yield node

    for folder in (model.path, store_directory(site.rig)):
        fill_page_cache(folder)
    with site.empty(new_node):
        name, started = uuid.uuid4().hex, time.time()
        container = {"volumeMounts": [_MOUNT]}
        site.cluster.start_pod(name, site.reference, *_COMMAND, container=container, hostNetwork=True, **spec)
        total, answered = site.cluster.output(name, 300).split()[-2:]
        site.remove_pods()
        servers.wait_until(lambda: not list(directory.glob("kubelet/pods/*/volumes/*/model")), "the volume to go", 120)
    return total, float(answered) - started


@job("pod-volume", "A pod that loads 2 GB of bf16 shards from a CSI volume that has no profile")
def pod_volume(rig: Rig, result: Result) -> None:
    with_profile(rig, model := sharded_model(rig))  # This records the program's profile too.
    with pod_site(rig, tag=LOADER, new_node=functools.partial(empty_node, rig, STORE, link=rig.fast_link)) as site:
        add_csi_driver(site.cluster)
        for name, rate, at_most in (("reference link", REFERENCE, 0.8), ("fast link", FAST, 1.0)):
            with contextlib.ExitStack() as stack:
                with network_of(site.network):  # The daemon and the init container share one link.
                    link = stack.enter_context(rig.link(rate))
                specs = {"volumes": [csi_volume("model", model.image)]}, _with_init_container(site, model, link)
                runs = []
                for _ in range(rig.runs):
                    (ours, csi), (theirs, init) = (_first_answer(site, model, link, spec) for spec in specs)
                    if ours != theirs:
                        raise RuntimeError(f"the weights have different sums: {ours} and {theirs}")
                    note(f"  {name}: CSI {csi:.2f} s, s5cmd {init:.2f} s")
                    runs.append((csi, init))
            label = f"{name}: time against an init container with s5cmd"
            result.ratio(label, [csi for csi, _ in runs], [init for _, init in runs], at_most=at_most)
