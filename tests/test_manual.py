"""The manual against the code. The cluster's walk-through is followed in tests/deploy, which has a cluster."""

import re

import pytest

from tests.support import reference_pages
from tests.support.walkthroughs import CHECKOUT, follow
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


def test_a_model_from_a_checkpoint(node, demo, pytestconfig):
    del node.env["CASFS_CHECKPOINT_KEY"]  # The page makes its own.
    demo["stand_ins"] |= {f"{before}8000": f"{before}{port}" for port in [free_port()] for before in (":", ".py ")}
    follow("first-checkpoint.md", node.directory, pytestconfig.option.record, timeout=280, **demo)


def test_signing(node, pytestconfig):
    stand_ins = {"/srv/demo": node.directory}
    follow("signing.md", node.directory, pytestconfig.option.record, env=node.env, stand_ins=stand_ins)
