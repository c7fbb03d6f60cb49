"""The tour's images, made of this machine's busybox and pushed to a registry of its own."""

import shutil
from pathlib import Path

from tools.bench.commands import run


def push_image(directory: Path, reference: str, *contents: tuple[Path, str]) -> None:
    """Push busybox and `contents`, each a folder and its place in the image, with `PATH` as in the Containerfile."""
    base, image = directory / "busybox", f"{directory / 'images'}:new"
    if not base.exists():
        for folder in ("bin", "tmp"):
            (base / folder).mkdir(parents=True)
        shutil.copy(str(shutil.which("busybox")), base / "bin")
        run("chroot", base, "/bin/busybox", "--install", "-s", "/bin")
        run("umoci", "init", "--layout", directory / "images")
    run("umoci", "new", "--image", image)
    for number, (source, target) in enumerate([(base, ""), *contents]):
        layer, move = directory / f"layer-{number}.tar", f"--transform=s,^\\.,.{target},S"
        run("tar", "--create", "--file", layer, "--directory", source, move, ".")
        run("umoci", "raw", "add-layer", "--image", image, layer)
    run("umoci", "config", "--image", image, "--config.env", "PATH=/usr/local/lib/casfs/bin:/bin")
    run("skopeo", "--insecure-policy", "copy", "--dest-tls-verify=false", f"oci:{image}", f"docker://{reference}")
