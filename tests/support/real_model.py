"""A real model from the Hugging Face Hub: 269 MB of bf16 weights in one file. It is downloaded once, into .tools."""

import functools
import hashlib
from pathlib import Path

import huggingface_hub
import safetensors

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ("config.json", "model.safetensors", "tokenizer.json")
_CACHE = Path(__file__).parents[2] / ".tools/hub"


@functools.cache
def hub_folder():
    """Return the hub's own files. They are symlinks, so index the folder with --dereference."""
    return Path(huggingface_hub.snapshot_download(NAME, allow_patterns=list(FILES), cache_dir=_CACHE))


def tensors(data):
    """Return the type, shape and hash of each tensor in the bytes of a safetensors file."""
    loaded = safetensors.deserialize(data)
    return {name: (each["dtype"], each["shape"], hashlib.sha256(each["data"]).digest()) for name, each in loaded}


@functools.cache
def hub_tensors():
    return tensors((hub_folder() / "model.safetensors").read_bytes())
