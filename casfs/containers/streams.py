"""Pipes that stand between our standard streams and a container's.

A container that is saved or restored has them, since a runtime can only put back the kind of descriptor that it saved.
Until `connect`, nothing flows, so a restore that fails has swallowed no input and printed no noise.
"""

import contextlib
import os
import select
import threading


class Streams:
    def __init__(self) -> None:
        (stdin, self._feed), (self._output, stdout), (self._errors, stderr) = os.pipe(), os.pipe(), os.pipe()
        self.theirs = [stdin, stdout, stderr]
        self._ours = {self._feed, self._output, self._errors}
        self._draining: list[threading.Thread] = []

    def handed_over(self) -> None:
        while self.theirs:
            os.close(self.theirs.pop())

    def connect(self, stdin: int | None, stdout: int, stderr: int) -> None:
        """With no `stdin`, the container's stays open and silent."""
        self._draining = [self._relay(self._output, stdout), self._relay(self._errors, stderr)]
        if stdin is not None:
            self._relay(stdin, self._feed)

    def unread_errors(self) -> str:
        readable = select.select([self._errors], [], [], 0)[0]
        return os.read(self._errors, 1 << 16).decode(errors="replace") if readable else ""

    def close(self) -> None:
        """Call once the container has gone; returns when all that it wrote has been passed on."""
        self.handed_over()
        for thread in self._draining:
            thread.join()
        while self._ours:
            os.close(self._ours.pop())

    def _relay(self, source: int, target: int) -> threading.Thread:
        (own,) = self._ours & {source, target}
        self._ours.remove(own)

        def pump() -> None:
            with contextlib.suppress(OSError):
                while select.select([source], [], []) and (data := os.read(source, 1 << 16)):
                    while data and select.select([], [target], []):
                        data = data[os.write(target, data) :]
            os.close(own)

        thread = threading.Thread(target=pump, daemon=True)
        thread.start()
        return thread
