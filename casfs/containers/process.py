"""The process that a container starts: the image's config with the user's changes, by Docker's rules."""

import os
import posixpath
from pathlib import Path
from typing import NamedTuple

import msgspec

from cache_tiers import go_json
from cache_tiers.errors import Damaged, Error
from casfs.containers.request import Request
from casfs.containers.tree import Tree

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MAX_ID = 2**31 - 1
_ACCOUNTS = "/etc/passwd", "/etc/group"


class CannotExecute(Error):
    """`status` is what a shell would exit with."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Process(NamedTuple):
    args: list[str]
    env: dict[str, str]
    cwd: str
    user: str


class Identity(NamedTuple):
    uid: int
    gid: int
    groups: list[int]


class Defaults(msgspec.Struct, rename="pascal"):
    entrypoint: list[str] | None = None
    cmd: list[str] | None = None
    env: list[str] | None = None
    user: str | None = None
    working_dir: str | None = None


class _ImageConfig(msgspec.Struct):
    config: Defaults | None = None


def read_defaults(config: bytes | str) -> Defaults:
    try:
        return go_json.decode(config or "{}", _ImageConfig).config or Defaults()
    except ValueError as error:
        raise Damaged(f"the image's config is not valid: {error}: rebuild the image") from error


def plan_process(config: str, request: Request) -> Process:
    defaults = read_defaults(config)
    if request.entrypoint is None:
        entrypoint = [] if defaults.entrypoint == [""] else defaults.entrypoint or []
        args = [*entrypoint, *(request.command or defaults.cmd or [])]
    else:
        args = [*([request.entrypoint] if request.entrypoint else []), *request.command]
    if not args:
        raise Error("the image has no command of its own: give one after --")
    settings = (text.partition("=") for text in [*(defaults.env or []), *request.env])
    env = {"PATH": DEFAULT_PATH} | {name: value for name, equals, value in settings if name and equals}
    cwd = posixpath.join("/", request.workdir or defaults.working_dir or "")
    return Process(args, env, cwd, request.user or defaults.user or "")


def check_command(process: Process, tree: Tree) -> None:
    """Each runtime has its own words and status for a command that is not there, so look before it does.

    The command begins to arrive meanwhile, with what the daemon expects it to need.
    """
    name = process.args[0]
    folders = [""] if "/" in name else process.env["PATH"].split(":")
    seen = False
    for folder in folders:
        path = posixpath.join(process.cwd, folder, name)
        if path.startswith(("/proc/", "/dev/")):
            return
        if found := tree.find(path):
            if os.path.isfile(found) and os.stat(found).st_mode & 0o111:
                return tree.read_ahead(path)
            seen = True
    if seen:
        raise CannotExecute(f"{name!r} in the container is not an executable file: check the command", 126)
    where = "" if "/" in name else f" on its PATH ({process.env['PATH']})"
    raise CannotExecute(f"the container has no {name!r}{where}: check the command", 127)


def find_identity(user: str, tree: Tree) -> Identity:
    """Resolve `USER[:GROUP]`, names or numbers, in the container's own /etc/passwd and /etc/group."""
    for path in _ACCOUNTS:
        # runc reads both files even for root, and would wait on a FIFO for ever.
        if (found := tree.find(path)) and Path(found).is_fifo():
            raise Error(f"the container's {path} is a FIFO, not a plain file: fix the image")
    try:
        uid, gid, groups = _look_up(user, tree)
    except Error:
        if user:
            raise
        uid, gid, groups = 0, 0, []  # Root needs neither file.
    # The primary group is also a supplementary one, as in Docker and containerd. Otherwise a setgid program could
    # drop it, and so read files that are closed to that group.
    return Identity(uid, gid, list(dict.fromkeys([gid, *groups])))


def read_accounts_ahead(tree: Tree) -> None:
    """Start fetching the files that `find_identity` reads."""
    for path in _ACCOUNTS:
        tree.read_ahead(path)


def _look_up(user: str, tree: Tree) -> Identity:
    name, _, group = user.partition(":")
    uid = _number(name or "0")
    accounts = (row for row in _table(tree, "/etc/passwd") if _number(row[3]) is not None)
    account = next((row for row in accounts if (row[0] == name if uid is None else int(row[2]) == uid)), None)
    if account:
        uid = int(account[2])
    if uid is None:
        raise Error(f"the container's /etc/passwd has no user {name!r}: give -u a name from it, or a number")
    if group:
        return Identity(uid, _find_group(group, tree), [])
    if account is None:
        return Identity(uid, 0, [])
    memberships = {int(row[2]) for row in _table(tree, "/etc/group") if account[0] in row[3].split(",")}
    return Identity(uid, int(account[3]), sorted(memberships))


def _find_group(group: str, tree: Tree) -> int:
    if (gid := _number(group)) is not None:
        return gid
    for row in _table(tree, "/etc/group"):
        if row[0] == group:
            return int(row[2])
    raise Error(f"the container's /etc/group has no group {group!r}: give -u a name from it, or a number")


def _table(tree: Tree, path: str) -> list[list[str]]:
    rows = ([*line.strip().split(":"), ""] for line in tree.lines(path))
    return [row for row in rows if len(row) > 3 and not row[0].startswith("#") and _number(row[2]) is not None]


def _number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= MAX_ID else None
