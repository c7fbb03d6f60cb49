"""`casfs run`, and the options of every command that starts a container."""

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

from cache_tiers.errors import Denied, Error, NotFound
from casfs.cli.options import Image, cache_dir_option, store_option
from casfs.cli.output import complain, warn
from casfs.containers.confinement import parse_confinement
from casfs.containers.images import Images, mounted_images, other_build, pin
from casfs.containers.request import ImageVolume, Request, container_path, parse_env, parse_mounts, parse_volumes
from casfs.containers.runtimes import RUNTIMES, Runtime, find_runtime
from casfs.control.client import Client
from casfs.control.operations import Operations
from casfs.short_digests import in_full


class ContainerCommand(click.Command):
    """Options may follow IMAGE, but whatever follows the first word of CMD is CMD's own, with or without `--`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [option for option in self.params if isinstance(option, click.Option) and not option.is_flag]
        valued = {name for option in options for name in option.opts}
        words = enumerate(args)
        seen_image = False
        for place, word in words:
            if word == "--":
                break
            if word in valued:
                next(words, None)
            elif not word.startswith("-"):
                if seen_image:
                    return super().parse_args(ctx, [*args[:place], "--", *args[place:]])
                seen_image = True
        return super().parse_args(ctx, args)


_OPTIONS = [
    click.argument("image", type=Image()),
    click.argument("command", nargs=-1, metavar="[-- CMD...]"),
    click.option(
        "--runtime",
        type=click.Choice(RUNTIMES),
        envvar="CASFS_RUNTIME",
        show_envvar=True,
        help="Default: the first of these on PATH.",
    ),
    click.option(
        "-v", "--volume", "volumes", multiple=True, metavar="HOST:PATH[:ro]", help="Mount a path of the host."
    ),
    click.option(
        "--mount",
        "mounts",
        multiple=True,
        metavar="type=image,src=IMAGE,dst=PATH",
        help="Mount another image of the store, such as a model, read-only.",
    ),
    click.option("-e", "--env", multiple=True, metavar="NAME[=VALUE]", help="Set a variable, or pass on your own."),
    click.option(
        "--ignore-env",
        multiple=True,
        metavar="NAME,...",
        help="Variables that may differ between a checkpoint and its restore. * matches any text.",
    ),
    click.option("--entrypoint", metavar="PROGRAM", help="Replace the image's entrypoint and drop its command."),
    click.option("-u", "--user", metavar="USER[:GROUP]", help="Names from the image, or numbers."),
    click.option("-w", "--workdir", metavar="PATH", help="The working directory."),
    click.option("--cap-add", multiple=True, metavar="NAME", help="Add a capability, such as NET_RAW, or ALL."),
    click.option("--cap-drop", multiple=True, metavar="NAME", help="Drop a capability, or ALL."),
    click.option(
        "--security-opt", multiple=True, metavar="seccomp=unconfined", help="Turn the filter of system calls off."
    ),
    click.option(
        "--gpus",
        metavar="all|N|device=NAME,...",
        help="Add all GPUs, N of them, or those named, from the node's CDI specification. Never yet run on a GPU.",
    ),
    store_option,
    cache_dir_option,
]


def _leave_terminal_if_in_background() -> None:
    """The runtime is outside job control, so after `casfs run ... &` it would take what is typed to the shell."""
    with contextlib.suppress(OSError):
        if os.tcgetpgrp(0) != os.getpgrp():
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), 0)


def container_options(function: Callable[..., None]) -> Callable[..., None]:
    """The command gets `image`, `store`, `cache_dir`, and the rest as one `request`."""

    @functools.wraps(function)
    def with_request(**given: Any) -> None:
        fields = {name: given.pop(name) for name in Request._fields if name != "confinement"}
        fields["ignore_env"] = tuple(" ".join(fields["ignore_env"]).replace(",", " ").split())
        try:
            fields["confinement"] = parse_confinement(*map(given.pop, ["cap_add", "cap_drop", "security_opt"]))
            fields["env"] = parse_env(fields["env"])
            fields["volumes"] = parse_volumes(fields["volumes"])
            fields["mounts"] = parse_mounts(fields["mounts"], fields["volumes"])
            if fields["workdir"]:
                fields["workdir"] = container_path(fields["workdir"], "the working directory")
            if fields["gpus"]:
                from casfs.containers.gpus import select_gpus

                for problem in select_gpus(fields["gpus"]).unread:
                    warn(problem)
        except (NotFound, Denied):
            raise
        except Error as error:
            raise click.UsageError(str(error)) from error
        fields["mounts"] = tuple(each._replace(image=in_full(given["store"], each.image)) for each in fields["mounts"])
        _leave_terminal_if_in_background()
        function(request=Request(**fields), **given)

    for option in reversed(_OPTIONS):
        with_request = option(with_request)
    return with_request


@click.command(cls=ContainerCommand)
@container_options
@click.option(
    "--restore",
    type=click.Choice(["auto", "always", "never"]),
    default="auto",
    help="auto restores a checkpoint that matches, and otherwise boots. always fails instead of booting; it also "
    "restores a checkpoint of the first release without comparing its volumes.",
)
@click.option("--no-prefetch", is_flag=True, help="Do not fetch the images' profiles ahead of the container.")
@click.option("--no-tty", is_flag=True, help="Give the container no terminal, even when run from one.")
def run(
    image: str, request: Request, store: str, cache_dir: Path, restore: str, no_prefetch: bool, no_tty: bool
) -> None:
    """Run a container from IMAGE, and exit as it does. Needs root.

    It has the host's network, and a writable layer that is removed when it ends.
    """
    terminal = os.isatty(0) and os.isatty(1) and not no_tty
    start = _Start(Client(cache_dir), store, request, find_runtime(request.runtime), not no_prefetch, terminal)
    with start.mounted(image, request.mounts, checkpoints=restore != "never") as images:
        if restore == "always" or images.root.checkpoints:
            status = start.restore_or_boot(image, images, must_restore=restore == "always")
        else:
            if images.root.checkpointed:
                complain(f"booting, as {other_build(images.root)}")
            status = start.boot(images)
    sys.exit(status)


class _Start(NamedTuple):
    """One `casfs run`. Its imports are late, so that they overlap the mount and a boot skips the checkpoint code."""

    client: Client
    store: str
    request: Request
    runtime: Runtime
    prefetch: bool
    terminal: bool

    @contextlib.contextmanager
    def mounted(self, image: str, volumes: Sequence[ImageVolume], checkpoints: bool) -> Iterator[Images]:
        def import_ahead() -> None:
            importlib.import_module("casfs.containers.container")
            # Only while the mount waits for the store, as the time is then free.
            if checkpoints and not done.wait(0.03):
                importlib.import_module("casfs.checkpoints.resume")

        done = threading.Event()
        (importing := threading.Thread(target=import_ahead)).start()
        try:
            with mounted_images(
                self.client,
                self.store,
                image,
                volumes,
                warn,
                prefetch=self.prefetch,
                checkpoints=checkpoints,
                command=self.request.command_hash,
            ) as images:
                done.set()
                yield images
        finally:
            # An import that is under way when Python exits would print a traceback below a refused mount's message.
            done.set()
            importing.join()

    def boot(self, images: Images) -> int:
        from casfs.containers.container import Container
        from casfs.containers.process import CannotExecute

        with Container(self.runtime, images, self.request) as container:
            try:
                container.boot(self.terminal)
            except CannotExecute as error:
                complain(f"error: {error}")
                return error.status
            return container.finish()

    def restore_or_boot(self, image: str, images: Images, must_restore: bool) -> int:
        from casfs.checkpoints.resume import RestoreFailed, find_checkpoint, run_restored
        from casfs.containers.container import RESTORED, Container

        def give_up(error: Error) -> None:
            if must_restore:
                raise Error(f"{error}; --restore always forbids a boot: see `casfs checkpoint ls`") from error
            complain(f"booting, as {error}")

        same_image = pin(image, images.root)
        try:
            checkpoint = find_checkpoint(self.client, images, self.request, self.runtime, must_restore)
        except Error as error:
            give_up(error)
            # The daemon does not prefetch the profile of an image that has checkpoints, so ask for it now.
            if self.prefetch:
                self.client.ask(Operations.prefetch, store=self.store, image=same_image)
            return self.boot(images)
        try:
            with Container(self.runtime, images, self.request, RESTORED) as container:
                return run_restored(self.client, self.store, checkpoint, container, self.prefetch, complain)
        except RestoreFailed as error:
            give_up(error)
        with self.mounted(same_image, [], checkpoints=False) as fresh:
            return self.boot(images._replace(root=fresh.root))
