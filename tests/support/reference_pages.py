"""Makes the manual's reference pages from the code."""

import inspect
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import click
import yaml

from casfs.cli import casfs
from casfs.observe.metrics import StatsCollector
from tests.support.stats import sample_stats

CHECKOUT = Path(__file__).parents[2]
_NOTICE = "<!-- Generated from the code by `tools/test tests/test_manual.py -k reference --record`. Do not edit. -->"

# The variables that are not an option's. Any other that the source names, and that is not internal, is an error.
_VARIABLES = {
    "CASFS_CDI_DIRS": "The folders in which `--gpus` looks for [CDI specifications](run.md#gpus).",
    "CASFS_NODE_RUNTIME": "The program that `casfs-runc` ends by calling. It overrides `/etc/casfs/node-runtime`.",
    "CASFS_CHECKPOINT_KEY": "The file that holds the [checkpoint key](checkpoints.md#the-checkpoint-key).",
    "CASFS_CHUNK_CACHE_SIZE": "The limit for the chunks that `casfs://` [keeps](python.md#the-users-cache).",
    "CASFS_CONFIG": "The path of the [TOML file](node.md#settings).",
    "CASFS_DOWNLOAD_DIR": "The [folder](python.md#the-users-cache) in which downloads and `casfs://` keep their data.",
    "CASFS_DOWNLOAD_SIZE": "The limit for the downloads there.",
    "CASFS_ROOT": "Set by casfs for `--ready-cmd` and `--first-work`: the container's root on the host.",
    "CASFS_S3_ENCRYPTION": "The [encryption](store.md#s3) to ask S3 for: `AES256`, `aws:kms` or `aws:kms:dsse`.",
    "CASFS_S3_KMS_KEY": "The KMS key for that encryption. By itself, it implies `aws:kms`.",
    "CASFS_SIGNING_KEY": "The private key with which images are signed: a path, or its PEM text.",
    "CASFS_TRUST": "The public keys whose signatures a node accepts: paths, or PEM text.",
    "CASFS_STATE_DIR": "The [state directory](node.md#the-state-directory).",
}
_INTERNAL = re.compile("CASFS_(INTERNAL_|HOST_|JOB$)")
_SHARED_OPTIONS = ("--store", "--cache-dir", "--json")
_POD_FIELDS = ("resources", "nodeSelector", "tolerations", "priorityClassName", "serviceAccountName")


def _text(text: str) -> str:
    """Put help on one line, and keep Markdown from reading markup or a table's bars in it."""
    parts = " ".join(text.replace("\b", "").split()).split("`")
    parts[::2] = [re.sub(r"([*<\\])", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts)


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in [head, *rows]]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def _contexts(context: click.Context) -> Iterator[click.Context]:
    """Yield one for each command below this one."""
    if isinstance(group := context.command, click.Group):
        for name in group.list_commands(context):
            if (command := group.get_command(context, name)) and not command.hidden:
                if not isinstance(command, click.Group):
                    yield click.Context(command, context, name)
                yield from _contexts(click.Context(command, context, name))


def _commands() -> list[click.Context]:
    return list(_contexts(click.Context(casfs, info_name="casfs")))


def _options(context: click.Context) -> Iterator[tuple[click.Option, tuple[str, str]]]:
    for option in context.command.params:
        if isinstance(option, click.Option) and (record := option.get_help_record(context)):
            yield option, (f"`{record[0]}`", _text(record[1]))


def commands_page() -> Iterator[str]:
    commands = _commands()
    shared = {
        row[0].strip("`").split()[0]: row for _, row in _options(next(c for c in commands if c.info_name == "mount"))
    }
    shared = {name: shared[name] for name in _SHARED_OPTIONS}
    yield "# Commands"
    yield _NOTICE
    yield "This is the text of each command's `--help`. [Another page](reference-settings.md) lists the other settings."
    links = [f"[`{each.command_path}`](#{each.command_path.replace(' ', '-')})" for each in commands]
    summaries = [_text(each.command.get_short_help_str(200)) for each in commands]
    yield _table(["Command", "What it does"], zip(links, summaries, strict=True))
    yield "## Shared options"
    yield _table(["Option", "Meaning"], shared.values())
    for context in commands:
        yield f"## {context.command_path}"
        yield f"```\n{' '.join([context.command_path, *context.command.collect_usage_pieces(context)])}\n```"
        yield from map(_text, inspect.cleandoc(context.command.help or "").split("\n\n"))
        rows = [row for _, row in _options(context)]
        if own := [row for row in rows if row not in shared.values()]:
            yield _table(["Option", "Meaning"], own)
        if others := [f"`{name}`" for name, row in shared.items() if row in rows]:
            yield f"[Shared options](#shared-options): {', '.join(others)}."


def _named_in_source(pattern: str, *folders: str) -> list[str]:
    files = itertools.chain.from_iterable((CHECKOUT / folder).rglob("*.py") for folder in folders)
    return sorted({name for file in files for name in re.findall(pattern, file.read_text())})


def _variables() -> Iterator[tuple[str, str]]:
    meanings = dict(_VARIABLES)
    for context in _commands():
        for option, _ in _options(context):
            if isinstance(option.envvar, str):
                meanings.setdefault(
                    option.envvar, f"The same as `{option.opts[0]}`. {_text(option.help or '')}".strip()
                )
    named = _named_in_source(r"\bCASFS_[A-Z0-9_]+", "casfs", "indexer", "cache_tiers", "deploy")
    if unknown := [name for name in named if name not in meanings and not _INTERNAL.match(name)]:
        raise LookupError(f"describe {', '.join(unknown)} in {__file__}")
    return ((f"`{name}`", meanings[name]) for name in sorted(meanings))


def _annotations() -> Iterator[tuple[str, str]]:
    """The code says which exist, and the table in the manual's page on pods says what each means."""
    page = (CHECKOUT / "docs/pod-restore.md").read_text()
    for name in _named_in_source(r'"(casfs/[a-z-]+)"', "casfs/pods"):
        if not (rows := re.findall(rf"^\| (`{name}[:`].*?) \| (.*) \|$", page, re.MULTILINE)):
            raise LookupError(f"describe the annotation {name} in the table of docs/pod-restore.md")
        yield from ((form, meaning.replace("](#", "](pod-restore.md#")) for form, meaning in rows)


def _values(node: yaml.Node, values: dict[str, object], lines: list[str], above: str = "") -> Iterator[Sequence[str]]:
    """Yield each value of the chart with its default, and with the comment above it as its meaning."""
    for key, child in node.value:
        before = (line.strip() for line in reversed(lines[: key.start_mark.line]))
        comment = reversed(list(itertools.takewhile(lambda line: line.startswith("#"), before)))
        meaning, value = _text(" ".join(line[1:] for line in comment)), values[key.value]
        if isinstance(value, dict) and value and key.value not in _POD_FIELDS:
            if meaning:
                yield f"`{above}{key.value}`", "", meaning
            yield from _values(child, value, lines, f"{above}{key.value}.")
        else:
            usual = "As in a pod's spec." if key.value in _POD_FIELDS else ""
            yield f"`{above}{key.value}`", f"`{json.dumps(value)}`", meaning or usual


def _metrics() -> Iterator[Sequence[str]]:
    for family in sorted(StatsCollector(sample_stats()).collect(), key=lambda family: family.name):
        labels = family._labelnames
        name = family.name + "_total" * (family.type == "counter")
        yield f"`{name}`", family.type, ", ".join(f"`{label}`" for label in labels), _text(family.documentation)


def settings_page() -> Iterator[str]:
    yield "# Variables, annotations, chart values and metrics"
    yield _NOTICE
    yield "## Variables"
    yield (
        "casfs also reads the usual variables of [each cloud](store.md#choosing-one), of "
        "[registry logins](sources.md#logins), and of [TLS and proxies](sources.md#tls-and-proxies)."
    )
    yield _table(["Variable", "Meaning"], _variables())
    yield "## Pod annotations"
    yield "These apply to pods that are [restored from checkpoints](pod-restore.md)."
    yield _table(["Annotation", "Meaning"], _annotations())
    yield "## Chart values"
    text = (CHECKOUT / "deploy/chart/values.yaml").read_text()
    yield _table(["Value", "Default", "Meaning"], _values(yaml.compose(text), yaml.safe_load(text), text.splitlines()))
    yield "## Metrics"
    yield "The daemon serves these at [`/metrics`](monitoring.md). [Another page](format-json.md) explains the labels."
    yield _table(["Metric", "Type", "Labels", "Meaning"], _metrics())


def pages() -> dict[Path, str]:
    made = {"reference-commands.md": commands_page(), "reference-settings.md": settings_page()}
    return {CHECKOUT / "docs" / name: "\n\n".join(paragraphs) + "\n" for name, paragraphs in made.items()}
