"""A release of this checkout and the packages that are installed beside it, built without the network."""

import importlib.metadata
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement

from tools.sandbox import containerd2_programs

_CHECKOUT = Path(__file__).parents[1]


def _installed_folders(name: str, extras: Sequence[str] = ()) -> set[Path]:
    """What `pip install --target` would make for a distribution, found in this environment."""
    distribution = importlib.metadata.distribution(name)
    tops = {path.parts[0] for path in distribution.files or []} - {"..", "__pycache__"}
    found = {Path(str(distribution.locate_file(top))) for top in tops}
    for needed in map(Requirement, distribution.requires or []):
        if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            found |= _installed_folders(needed.name)
    return found


def build_release(directory: Path) -> Path:
    packages, release = directory / "packages", directory / "release"
    packages.mkdir()
    ours = [_CHECKOUT / name for name in ("casfs", "indexer", "cache_tiers")]
    folders = [
        *_installed_folders("casfs", ["snapshotter"]),
        *_installed_folders("tomlkit"),
        *_installed_folders("lightkube"),
        *ours,
    ]
    for name, folder in {folder.name: folder for folder in folders}.items():
        (packages / name).symlink_to(folder)
    criu = f"--criu={containerd2_programs().with_name('forky')}"  # where tools/get-runtimes puts it
    # As in the Containerfile, the script's Python must do without the installed packages.
    subprocess.run([sys.executable, "-I", "-S", _CHECKOUT / "deploy/release.py", criu, packages, release], check=True)
    return release
