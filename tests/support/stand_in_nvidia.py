"""A stand-in for NVIDIA's driver and runtime. It shows which calls casfs makes, and nothing about a real GPU.

Its cards are /dev/zero under other names. Its library keeps each process's state in a file, and logs every change.
"""

import contextlib
import json
import subprocess
import sys
import uuid

from tests.deploy.conftest import write_script

MODELS = ["H100", "H100", "A100"]
UUIDS = [uuid.UUID(int=number + 1) for number in range(len(MODELS))]
# The shell has GPU state. Its `sleep` children have only inherited the device.
HOLD_GPU = "exec 5<$(ls /dev/nvidia[0-9])"

_LIBRARY = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { RUNNING, LOCKED, CHECKPOINTED, NOT_INITIALIZED = 3, ILLEGAL_STATE = 401, UNKNOWN = 999 };
struct restore { unsigned char *pairs; unsigned count; };

static FILE *open_for(const char *pattern, int pid, const char *mode) {
    char path[512];
    snprintf(path, sizeof path, pattern, pid);
    return fopen(path, mode);
}
static int state_of(int pid, int otherwise) {
    FILE *file = open_for(FOLDER "/state-%d", pid, "r");
    if (file) otherwise = fgetc(file), fclose(file);
    return otherwise;
}
static int change(const char *name, int pid, int from, int to, struct restore *map) {
    /* A restored process is new to the driver. */
    if (state_of(pid, from == CHECKPOINTED ? CHECKPOINTED : RUNNING) != from) return ILLEGAL_STATE;
    FILE *file = open_for(FOLDER "/state-%d", pid, "w"), *log = fopen(FOLDER "/calls", "a");
    fputc(to, file), fclose(file);
    fputs(name, log);
    for (unsigned at = 0; map && at < 32 * map->count; at++) fprintf(log, at % 16 ? "%02x" : ":%02x", map->pairs[at]);
    fputc('\n', log), fclose(log);
    return 0;
}
int cuInit(unsigned flags) { return 0; }
int cuGetErrorName(int status, const char **name) {
    *name = status == UNKNOWN ? "CUDA_ERROR_UNKNOWN" : "CUDA_ERROR_ILLEGAL_STATE";
    return 0;
}
int cuCheckpointProcessGetState(int pid, int *state) {
    char name[32] = "";
    FILE *file = open_for("/proc/%d/comm", pid, "r");
    if (file) fgets(name, sizeof name, file), fclose(file);
    if (!access(FOLDER "/broken", F_OK)) return UNKNOWN;
    *state = state_of(pid, RUNNING);
    return strcmp(name, "sh\n") ? NOT_INITIALIZED : 0;
}
int cuCheckpointProcessLock(int pid, void *_) { return change("Lock", pid, RUNNING, LOCKED, 0); }
int cuCheckpointProcessCheckpoint(int pid, void *_) { return change("Checkpoint", pid, LOCKED, CHECKPOINTED, 0); }
int cuCheckpointProcessRestore(int pid, void *map) { return change("Restore", pid, CHECKPOINTED, LOCKED, map); }
int cuCheckpointProcessUnlock(int pid, void *_) { return change("Unlock", pid, LOCKED, RUNNING, 0); }
"""

# Like NVIDIA's, it edits the specification for `create`, by the variable that the device plugin sets.
_RUNTIME = """#!/bin/sh
for word; do
  [ "$before" = --bundle ] && grep -qs NVIDIA_VISIBLE_DEVICES=GPU- "$word/config.json" && {edit} "$word/config.json"
  before=$word
done
exec runc "$@"
"""
_EDIT = """
import json, pathlib, sys
spec = json.loads((path := pathlib.Path(sys.argv[1])).read_text())
(card,) = (entry for entry in spec["process"]["env"] if entry.startswith("NVIDIA_VISIBLE_DEVICES="))
node = {"path": f"/dev/nvidia{int(card[-1]) - 1}", "type": "c", "major": 1, "minor": 5}
spec["linux"]["devices"] = [*(spec["linux"].get("devices") or []), node]
path.write_text(json.dumps(spec))
"""


def moved(old, new):
    """The line that the library logs for a restore from one card onto another."""
    return f"Restore:{UUIDS[old].hex}:{UUIDS[new].hex}"


class StandInNvidia:
    def __init__(self, folder):
        self.folder = folder
        runtime = folder / "nvidia-container-runtime"
        write_script(runtime, _RUNTIME.format(edit=f"{sys.executable} -IS {folder}/edit.py"))
        (folder / "edit.py").write_text(_EDIT)
        command = ["gcc", "-w", "-shared", "-fPIC", f'-DFOLDER="{folder}"', "-xc", "-", "-o", folder / "libcuda.so.1"]
        subprocess.run(command, input=_LIBRARY, text=True, check=True)
        devices = []
        for number, model in enumerate(MODELS):
            (card := folder / f"driver/nvidia/gpus/0000:0{number}:00.0").mkdir(parents=True)
            fields = {"Model": model, "GPU UUID": f"GPU-{UUIDS[number]}", "Device Minor": number}
            (card / "information").write_text("".join(f"{name}: \t {value}\n" for name, value in fields.items()))
            node = {"path": f"/dev/nvidia{number}", "hostPath": "/dev/zero"}
            devices.append({"name": str(number), "containerEdits": {"deviceNodes": [node]}})
        (folder / "nvidia.json").write_text(json.dumps({"kind": "nvidia.com/gpu", "devices": devices}))
        self.set_version("580.65.06")
        self.env = {"LD_LIBRARY_PATH": str(folder), "CASFS_CDI_DIRS": str(folder), "CASFS_NODE_RUNTIME": str(runtime)}

    def set_version(self, version):
        (self.folder / "driver/nvidia/version").write_text(f"NVRM version: NVIDIA UNIX Kernel Module  {version}  Mon\n")

    @contextlib.contextmanager
    def loaded(self, run=lambda *words: subprocess.run(words, check=True)):
        """Show its files in /proc, in the mount namespace in which `run` runs a command."""
        run("mount", "--bind", self.folder / "driver", "/proc/driver")
        try:
            yield self
        finally:
            run("umount", "--lazy", "/proc/driver")

    def take_calls(self):
        log = self.folder / "calls"
        calls = log.read_text().split() if log.exists() else []
        log.unlink(missing_ok=True)
        return calls
