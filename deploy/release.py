"""Build a release: one relocatable folder with casfs, Python and every shared library that they load.

    python3 deploy/release.py PACKAGES RELEASE

PACKAGES is a folder that `pip install --target` filled, with the Python that runs this script. A release asks nothing
of its host but the kernel, `sh` and `readlink`. Building one needs glibc 2.34 or later.
"""

import argparse
import hashlib
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

DEPLOY = Path(__file__).parent
UNUSED_IN_STDLIB = shutil.ignore_patterns(
    *("site-packages", "dist-packages", "sitecustomize.py", "test", "config-3*", "*.opt-?.pyc"),
    *("idlelib", "ensurepip", "lib2to3", "turtledemo", "tkinter", "_tkinter*"),
)
CRIU_LAUNCHER = """\
#!/bin/sh
here=${0%/*}
exec "$here/lib/loader" --inhibit-cache --library-path "$here/lib" "$here/lib/criu" "$@"
"""


def copy_python(release: Path) -> None:
    (release / "libexec").mkdir()
    shutil.copy2(sys.executable, release / "libexec/python")
    shutil.copytree(sysconfig.get_path("stdlib"), release / "stdlib", ignore=UNUSED_IN_STDLIB)
    shutil.copytree(DEPLOY / "launchers", release / "bin")
    Path(shutil.copy(release / "packages/casfs/pods/casfs-runc", release / "bin")).chmod(0o755)
    # This file also makes Python ignore PYTHONPATH, PYTHONHOME and the user's site folder.
    (release / "bin/python3._pth").write_text("../stdlib\n../stdlib/lib-dynload\n../packages\n")


def copy_libraries(release: Path) -> None:
    """Copy the libraries that the interpreter and the extension modules link to, except those inside wheels."""
    binaries = [sys.executable, *map(str, release.rglob("*.so"))]
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    if missing := sorted(set(re.findall(r"(\S+) => not found", listing))):
        sys.exit(f"cannot build a release without {', '.join(missing)}: install that first")
    (release / "lib").mkdir()
    for name, path in dict(re.findall(r"\t([^/\s]+) => (/.*) \(0x", listing)).items():
        if not Path(path).is_relative_to(release):
            shutil.copy2(path, release / "lib" / name)
    # Process lists show the loader's name.
    shutil.copy2(re.findall(r"\t(/\S+) \(0x", listing)[0], release / "libexec/casfs")


def copy_criu(system: Path, release: Path) -> None:
    """`system` is the root of a Debian that has criu 4.2 or later. Earlier ones save no socket on recent kernels."""
    program = system / "usr/sbin/criu"
    (loader,) = system.glob("usr/lib/*-linux-gnu/ld-linux-*.so.?")
    listing = subprocess.check_output([loader, "--library-path", loader.parent, "--list", program], text=True)
    (folder := release / "criu/lib").mkdir(parents=True)
    for name, path in re.findall(r"\t([^/\s]+) => (/.*) \(0x", listing):
        shutil.copy2(path, folder / name)
    shutil.copy2(loader, folder / "loader")
    shutil.copy2(program, folder)
    (release / "criu/criu").write_text(CRIU_LAUNCHER)
    (release / "criu/criu").chmod(0o755)


def name_of(release: Path) -> str:
    """The version and a digest of the content, so that two builds of one version never share a folder."""
    digest = hashlib.sha256()
    for path in sorted(release.rglob("*")):
        if path.is_file() and path.suffix != ".pyc":
            digest.update(bytes(path.relative_to(release)) + b"\0" + hashlib.sha256(path.read_bytes()).digest())
    # The module cannot be run here, because this Python does not have the packages that it imports.
    (version,) = re.findall(r'__version__ = "(.+)"', (release / "packages/casfs/__init__.py").read_text())
    return f"{version}-{digest.hexdigest()[:12]}"


def build(packages: Path, release: Path, criu: Path | None) -> None:
    shutil.copytree(packages, release / "packages")
    shutil.copytree(DEPLOY, release / "packages/deploy", ignore=shutil.ignore_patterns("chart", "launchers"))
    copy_python(release)
    copy_libraries(release)
    if criu:
        copy_criu(criu, release)
    (release / "NAME").write_text(name_of(release))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("packages", type=Path)
    parser.add_argument("release", type=Path)
    parser.add_argument("--criu", type=Path, metavar="ROOT", help="A Debian system to take criu from, for casfs-runc.")
    arguments = parser.parse_args()
    if not (arguments.packages / "casfs").is_dir():
        parser.error(f"casfs is not installed in {arguments.packages}: use pip install --target")
    if arguments.release.exists():
        parser.error(f"{arguments.release} exists already: name a new folder")
    build(arguments.packages, arguments.release.absolute(), arguments.criu)
