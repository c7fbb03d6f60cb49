"""Runs the commands of a page's `console` blocks in one shell, and compares their output with what the page shows.

Numbers, units and digests may differ, and a line `...` stands for any lines. With `--record`, the page is rewritten
with what the commands printed.
"""

import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
_BLOCK = re.compile(r"(?<=```console\n).*?(?=```)", re.DOTALL)
# A command goes on after a backslash, and to the end of a here-document.
_STEP = re.compile(r"^\$ (.*<<'?EOF'?.*\n(?:.*\n)*?EOF\n|(?:.*\\\n)*.*\n)((?:(?!\$ ).*\n)*)", re.MULTILINE)
_VARIES = re.compile(r"\b[0-9a-f]{12,}\b|\d[\d.,]*( ?(bytes?|[KMG]i?B|ms|s|m)\b)?")


def _shape(line):
    return " ".join(_VARIES.sub("N", line).split())


def _matched(shown, printed):
    """Return `shown` with the printed line in the place of each of its own, or None if they do not match."""
    parts = ["(?:.*\n)*?" if line == "..." else f"({re.escape(_shape(line))})\n" for line in shown]
    shapes = "".join(f"{_shape(line)}\n" for line in printed)
    if not (found := re.fullmatch("".join(parts), shapes)):
        return None
    groups = iter(range(1, len(shown) + 1))
    return [line if line == "..." else printed[shapes.count("\n", 0, found.start(next(groups)))] for line in shown]


def _run(commands, prefix, directory, env, timeout):
    """Return each command's output. The first that fails ends the shell."""
    with tempfile.TemporaryDirectory(dir=directory) as logs:
        steps = "".join(f"{{ {command}}} >{logs}/{number} 2>&1\n" for number, command in enumerate(commands))
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        options = {"cwd": directory, "env": {**os.environ, "PATH": path, "COLUMNS": "120", **env}}
        shell = [*prefix, "bash", "-c", f"set -e -o pipefail; cd {directory}\n{steps}"]
        with subprocess.Popen(shell, stdin=subprocess.DEVNULL, start_new_session=True, **options) as process:
            try:
                process.wait(timeout)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
        outputs = [Path(logs, str(number)).read_text() for number in range(len(os.listdir(logs)))]
    assert not process.returncode, f"$ {commands[len(outputs) - 1]}{outputs[-1]}"
    return outputs


def follow(name, directory, record, *, env=None, stand_ins=None, prefix=(), timeout=150):
    """Follow docs/NAME in `directory`. `stand_ins` maps text of the page to what takes its place in this test."""
    page, stand_ins = CHECKOUT / "docs" / name, stand_ins or {}
    text = page.read_text()

    def replaced(text, pairs):
        for old, new in pairs:
            text = text.replace(str(old), str(new))
        return text

    steps = [step for block in _BLOCK.findall(text) for step in _STEP.findall(block)]
    commands = [replaced(command, stand_ins.items()) for command, _ in steps]
    outputs = iter(_run(commands, prefix, directory, env or {}, timeout))

    def compare(step):
        output = replaced(next(outputs), [(ours, theirs) for theirs, ours in stand_ins.items()])
        printed = [line.rstrip() for line in output.splitlines()]
        lines = _matched(step[2].splitlines(), printed)
        assert record or lines is not None, f"the page shows\n{step[0]}but the command printed\n{output}"
        return f"$ {step[1]}" + "".join(f"{line}\n" for line in (printed if lines is None else lines))

    text = _BLOCK.sub(lambda block: _STEP.sub(compare, block[0]), text)
    if record:
        page.write_text(text)
