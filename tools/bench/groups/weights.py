"""A program that loads a model from an image volume, on an empty node behind the fast link."""

import functools
from pathlib import Path

import numpy
import safetensors.numpy

from tools import servers
from tools.bench.baselines import under_runc, warm
from tools.bench.commands import Done
from tools.bench.downloads import STORE, Folder, indexed, s5cmd_download, served_folder, store_directory
from tools.bench.jobs import job
from tools.bench.node import empty_node
from tools.bench.programs import Command, python
from tools.bench.results import Result
from tools.bench.rig import Rig, note

_TAG = "loader"
_SHARDS, _TENSORS, _SHAPE = 4, 30, (2048, 2048)
_LOAD = python(
    "import glob, torch, safetensors.torch as s\n"
    "shards = map(s.load_file, sorted(glob.glob('/mnt/*.safetensors')))\n"
    "print(sum(int(t.view(torch.int32).sum(dtype=torch.int32)) for shard in shards for t in shard.values()))"
)
_STREAM = (
    "import os, torch\n"
    "os.environ.update({env!r}, RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING='0', RUNAI_STREAMER_CONCURRENCY='16')\n"
    "from runai_model_streamer import SafetensorsStreamer\n"
    "with SafetensorsStreamer() as s:\n"
    "    s.stream_files({urls!r})\n"
    "    print(sum(int(t.view(torch.int32).sum(dtype=torch.int32)) for _, t in s.get_tensors()))"
)


def _write_shards(folder: Path) -> None:
    folder.mkdir()
    dice = numpy.random.default_rng(0)
    for shard in range(1, _SHARDS + 1):
        tensors = {f"layers.{shard}.{n}": dice.standard_normal(_SHAPE, numpy.float32) for n in range(_TENSORS)}
        safetensors.numpy.save_file(tensors, folder / f"model-{shard:05}-of-{_SHARDS:05}.safetensors")


def _download_gpt2(folder: Path) -> None:
    import huggingface_hub

    folder.mkdir()
    (folder / "model.safetensors").write_bytes(
        Path(huggingface_hub.hf_hub_download("openai-community/gpt2", "model.safetensors")).read_bytes()
    )


def _arguments(rig: Rig, model: Folder, command: Command) -> list[str]:
    image = indexed(rig, _TAG, lambda: f"oci:{rig.image(_TAG)}")
    return ["--mount", f"type=image,src={model.image},dst=/mnt", image, "--", *command]


def _record(rig: Rig, model: Folder) -> None:
    def profile(_: Path) -> None:
        with empty_node(rig, str(store_directory(rig)), link=rig.fast_link) as node:
            node.casfs("profile", *_arguments(rig, model, _LOAD))

    rig.prepared(f"stores/profiled/{model.image}", profile)


def _downloaded_first(rig: Rig, model: Folder) -> Done:
    warm(rig, _TAG, _LOAD)
    with rig.scratch() as scratch:
        download = s5cmd_download(model, rig.fast_link, scratch)
        start = under_runc(rig, _TAG, _LOAD, volume=scratch)
    return Done(download + start.seconds, start.output)


def _cold(rig: Rig, model: Folder, *options: str) -> Done:
    with empty_node(rig, STORE, link=rig.fast_link) as node:
        return node.casfs("run", *options, *_arguments(rig, model, _LOAD))


def _streamed(rig: Rig, model: Folder) -> Done:
    code = _STREAM.format(env=servers.S3(rig.fast_link.port).env, urls=model.urls)
    return under_runc(rig, _TAG, python(code))


def _in_turn(rig: Rig, ways: dict[str, "functools.partial[Done]"]) -> dict[str, list[float]]:
    runs = [{name: way() for name, way in ways.items()} for _ in range(rig.runs)]
    if len(sums := {done.output.split()[-1] for each in runs for done in each.values()}) != 1:
        raise RuntimeError(f"the weights have different sums: {sums}")
    for each in runs:
        note("  " + ", ".join(f"{name} {done.seconds:.2f} s" for name, done in each.items()))
    return {name: [each[name].seconds for each in runs] for name in ways}


@job("shards", "Importing torch, then loading and summing 2 GB of safetensors shards")
def shards(rig: Rig, result: Result) -> None:
    model = served_folder(rig, "shards", _write_shards)
    _record(rig, model)
    # The same files in a folder with another time are another image, which has no profile.
    bare = served_folder(rig, "shards-bare", functools.partial(_link_files, model.path))
    seconds = _in_turn(
        rig,
        {
            "s5cmd": functools.partial(_downloaded_first, rig, model),
            "profiles": functools.partial(_cold, rig, model),
            "the program's profile": functools.partial(_cold, rig, bare),
            "no profile": functools.partial(_cold, rig, model, "--no-prefetch"),
            "Run:ai": functools.partial(_streamed, rig, model),
        },
    )
    against = "against s5cmd and then a warm start"
    result.ratio(f"with profiles, {against}", seconds["profiles"], seconds["s5cmd"], at_most=0.95)
    result.ratio(
        f"with none for the model, {against}", seconds["the program's profile"], seconds["s5cmd"], at_most=1.25
    )
    result.ratio(f"with none for either image, {against}", seconds["no profile"], seconds["s5cmd"], at_most=1.25)
    result.ratio("with profiles, against the Run:ai streamer on a warm node", seconds["profiles"], seconds["Run:ai"])


def _link_files(source: Path, folder: Path) -> None:
    folder.mkdir()
    for file in source.iterdir():
        (folder / file.name).hardlink_to(file)


@job("gpt2", "The same for openai-community/gpt2, 548 MB in one file")
def gpt2(rig: Rig, result: Result) -> None:
    model = served_folder(rig, "gpt2", _download_gpt2)
    _record(rig, model)
    ways = {"s5cmd": functools.partial(_downloaded_first, rig, model), "casfs": functools.partial(_cold, rig, model)}
    seconds = _in_turn(rig, ways)
    result.ratio("with profiles, against s5cmd and then a warm start", seconds["casfs"], seconds["s5cmd"])
