"""Pods that run this checkout with this machine's Python, so that no test has to build and unpack a whole release."""

import os
import sys
from pathlib import Path

import yaml

from tests.deploy.conftest import REPOSITORY
from tests.support.layers import file, layer
from tools.cluster import CHART

_PATH = [folder for folder in (*sys.path, str(REPOSITORY)) if os.path.isabs(folder) and os.path.isdir(folder)]
_NEEDED = {Path(each) for each in ("/usr", "/lib", "/lib64", sys.prefix, sys.base_prefix, *_PATH)}
_FOLDERS = sorted(str(each) for each in _NEEDED if each.exists() and _NEEDED.isdisjoint(each.parents))
PYTHON = ["env", f"PYTHONPATH={os.pathsep.join(_PATH)}", sys.executable]
PYTHON_VOLUMES = [{"name": f"host-{n}", "hostPath": {"path": path}} for n, path in enumerate(_FOLDERS)]
PYTHON_MOUNTS = [{"name": f"host-{n}", "mountPath": path, "readOnly": True} for n, path in enumerate(_FOLDERS)]


def launchers_layer():
    """With busybox below it and `PYTHON_MOUNTS`, this is a release whose root is the container's."""
    scripts = {name: (REPOSITORY / "deploy/launchers" / name).read_text() for name in ("casfs", "casfs-host")}
    scripts["python3"] = f'#!/bin/sh\nexec {" ".join(PYTHON)} "$@"\n'
    release = [file(f"release/bin/{name}", text, mode=0o755) for name, text in scripts.items()]
    return layer(*release, file("bin/casfs-host", '#!/bin/sh\nexec /release/bin/casfs-host "$@"\n', mode=0o755))


def apply_chart(cluster, values):
    """Install or upgrade the chart, with Python added to its DaemonSet. Return the kinds of its objects."""
    objects = list(yaml.safe_load_all(cluster.helm("template", "casfs", CHART, values=values).stdout))
    (pod,) = (each["spec"]["template"]["spec"] for each in objects if each["kind"] == "DaemonSet")
    pod["volumes"] += PYTHON_VOLUMES
    pod["containers"][0]["volumeMounts"] += PYTHON_MOUNTS
    cluster.kubectl("apply", "-f-", stdin={"apiVersion": "v1", "kind": "List", "items": objects})
    return sorted(each["kind"] for each in objects)
