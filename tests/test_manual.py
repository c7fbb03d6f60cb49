"""The manual against the code. The cluster's walk-through is followed in tests/deploy, which has a cluster."""

import os
import re
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import reference_pages
from tests.support.walkthroughs import CHECKOUT, follow
from tools.sandbox import containerd2_programs
from tools.servers import free_port

PAGES = [*sorted(CHECKOUT.glob("*.md")), *sorted(CHECKOUT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_reference_is_what_the_code_says(pytestconfig):
    for path, text in reference_pages.pages().items():
        if pytestconfig.option.record:
            path.write_text(text)
        assert path.read_text() == text, "run `tools/test tests/test_manual.py -k reference --record`"


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def test_every_file_that_the_architecture_names_exists():
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", (CHECKOUT / "docs/architecture.md").read_text())
    assert paths and [path for path in paths if not (CHECKOUT / path).exists()] == []


def test_every_test_that_the_threat_model_names_exists():
    named = set(re.findall(r"`(test_\w+)`", (CHECKOUT / "docs/threat-model.md").read_text()))
    source = "".join(file.read_text() for file in (CHECKOUT / "tests").rglob("test_*.py"))
    assert named and named - set(re.findall(r"def (test_\w+)", source)) == set()


def test_every_message_under_troubleshooting_is_in_the_source():
    files = [file for top in ("casfs", "indexer", "cache_tiers", "deploy") for file in (CHECKOUT / top).rglob("*.py")]
    # Adjacent string literals are joined, as Python joins them.
    source = re.sub(r'"\s+f?"', "", "".join(file.read_text() for file in files))
    page = (CHECKOUT / "docs/troubleshooting.md").read_text().partition("## Errors inside a container")[0]
    cells = re.findall(r"(?m)^\| (`.*?`) \|", page)
    parts = [part.strip() for cell in cells for message in re.findall("`(.*?)`", cell) for part in message.split("…")]
    assert parts and [part for part in parts if part not in source] == []


@pytest.fixture
def demo(node):
    """The options with which a walk-through runs in `node`'s directory, whose daemon ends with the test."""
    node.move_cache(node.directory / "demo/cache")
    (node.directory / "examples").symlink_to(CHECKOUT / "examples")
    return {"env": node.env, "stand_ins": {"/srv/demo": node.directory / "demo"}}


def test_one_machine(node, demo, pytestconfig):
    follow("first-machine.md", node.directory, pytestconfig.option.record, **demo)


@pytest.fixture
def runtimes():
    """A folder in which tools/get-runtimes finds its downloads already. It lies beside them, for the hard links."""
    tools = containerd2_programs().parent
    with tempfile.TemporaryDirectory(dir=tools) as folder:
        for name in ("forky", "trixie-files", "runc"):
            if (tools / name).exists():
                Path(folder, name).symlink_to(tools / name)
        yield folder


def test_a_model_from_a_checkpoint(node, demo, runtimes, pytestconfig):
    """pip and apt resolve what the page installs, but change nothing. criu is on the path once the page adds it."""
    (node.directory / "tools").symlink_to(CHECKOUT / "tools")
    folders = [os.path.dirname(sys.executable), *os.get_exec_path()]
    node.env["PATH"] = os.pathsep.join(folder for folder in folders if not folder.endswith(".tools/bin"))
    demo["stand_ins"] |= {
        "pip install '.": f"pip install --dry-run '{CHECKOUT}",
        "apt-get install": "apt-get install --simulate",
        "/opt/casfs-runtimes": runtimes,
    }
    del node.env["CASFS_CHECKPOINT_KEY"]  # The page makes its own.
    demo["stand_ins"] |= {f"{before}8000": f"{before}{port}" for port in [free_port()] for before in (":", ".py ")}
    follow("first-checkpoint.md", node.directory, pytestconfig.option.record, timeout=280, **demo)


def test_signing(node, pytestconfig):
    stand_ins = {"/srv/demo": node.directory}
    follow("signing.md", node.directory, pytestconfig.option.record, env=node.env, stand_ins=stand_ins)
