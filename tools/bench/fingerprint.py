"""Tells whether stores that an earlier run kept are still what `casfs index` would write."""

from pathlib import Path

from tools.bench.commands import CASFS, run
from tools.bench.synthetic import noise, write_folder, write_weights


def store_fingerprint(scratch: Path) -> str:
    """Index a small sample, and return the size of its packs and the kind and version of each object.

    A hash of the source would change with every edit, and have tens of gigabytes indexed again for nothing.
    """
    sample, store = scratch / "sample", scratch / "store"
    write_folder(sample, noise("sample", 1 << 20))
    write_weights(sample / "model.safetensors", "sample", 1)
    (sample / "text").write_text(str(list(range(100_000))))
    run(*CASFS, "index", "--store", store, f"path:{sample}", "sample")
    objects = [path for path in store.rglob("*") if path.is_file()]
    packed = sum(path.stat().st_size for path in objects if path.is_relative_to(store / "packs"))
    first_lines = {path.read_bytes().partition(b"\n")[0] for path in objects}
    formats = sorted(line.decode() for line in first_lines if line.startswith(b"casfs "))
    return "\n".join([f"{packed} bytes in packs", *formats, ""])
