"""GPU checkpoints, against a stand-in for NVIDIA's driver. Nothing here runs on a GPU."""

import contextlib

import pytest

from tests.casfs.checkpoints.test_restore import PAUSE
from tests.support.node import Node
from tests.support.stand_in_nvidia import HOLD_GPU, StandInNvidia, moved

# The last `sleep` is still there at the save, with the device open and no GPU state.
COMMAND = ["app", "sh", "-c", f"{HOLD_GPU}; sleep 100 & {PAUSE}; sleep 0.5; echo /dev/nvidia*"]
CREATE = ["checkpoint", "create", "--ready-file=/tmp/ready", "--gpus=1", *COMMAND]


@pytest.fixture(scope="module")
def nvidia(make_directory):
    with StandInNvidia(make_directory()).loaded() as nvidia:
        yield nvidia


@pytest.fixture(scope="module")
def creator(make_directory, busybox, nvidia):
    with contextlib.closing(Node(make_directory(), env=nvidia.env)) as node:
        node("index", busybox, "app")
        yield node


def test_gpu_state_is_saved_and_restored_onto_another_card_of_the_same_model(creator, nvidia):
    creator(*CREATE)
    assert nvidia.take_calls() == ["Lock", "Checkpoint", "Restore", "Unlock"]
    assert creator("run", "--restore=always", "--gpus=device=1", *COMMAND).stdout == "/dev/nvidia1\n"
    assert nvidia.take_calls() == [moved(0, 1), "Unlock"]
    assert "needs other GPUs (H100)" in creator.refused("run", "--restore=always", "--gpus=device=2", *COMMAND)


def test_a_drivers_error_is_not_taken_for_a_lack_of_gpu_state(creator, nvidia):
    (broken := nvidia.folder / "broken").touch()
    try:
        assert "GetState for process 1 (busybox) with CUDA_ERROR_UNKNOWN" in creator.refused(*CREATE)
    finally:
        broken.unlink()
