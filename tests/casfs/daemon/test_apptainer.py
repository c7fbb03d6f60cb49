import os
import re
import subprocess
from pathlib import Path

import pytest

import casfs
from tests.support.indexing import MIB, noise
from tests.support.layers import busybox_image, file, layer, oci_image

PAGE = Path(casfs.__file__).parents[1] / "docs/apptainer.md"


@pytest.mark.conda
def test_the_page_s_job_runs_an_image_and_a_model_without_root(ordinary_user, short_path):
    store = casfs.Store(short_path / "store")
    config = {"Env": ["PATH=/opt/app:/bin", "GREETING=two words, $(and) `more`\nlines"]}
    program = file("opt/app/serve", '#!/bin/sh\nid -u; echo "$GREETING"; cat /model/config.json; exit 7', mode=0o755)
    store.index(busybox_image(short_path / "app", layer(program), config=config), "app:1")
    store.index(oci_image(short_path / "model", layer(file("config.json", "{}"), file("w", noise(MIB)))), "smol:1")
    (script := short_path / "job").write_text(re.search(r"```bash\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    for name in "home", "tmp":
        (short_path / name).mkdir()
        os.chown(short_path / name, ordinary_user["user"], ordinary_user["group"])
    env = os.environ | {"CASFS_STORE": store.url, "HOME": f"{short_path}/home", "TMPDIR": f"{short_path}/tmp"}

    done = subprocess.run(
        ["bash", script, "serve"], env=env, capture_output=True, text=True, timeout=120, **ordinary_user
    )

    assert done.stdout.startswith("65534\ntwo words, $(and) `more`\nlines\n{}"), done.stderr
    assert done.returncode == 7, done.stderr
    assert os.listdir(short_path / "tmp") == []
    assert str(short_path) not in Path("/proc/self/mountinfo").read_text()
