"""The challenges in `WWW-Authenticate`. Several headers arrive joined by commas, as several challenges in one do."""

import re
from typing import NamedTuple

# Registries leave out the quotes even around URLs, so a bare value runs to the next comma or space.
_WORD = re.compile(r'([^\s,="]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*))|(\s+(?=[^\s,]))?)')


class Challenge(NamedTuple):
    """The scheme and the parameters' names are in lower case."""

    scheme: str
    parameters: dict[str, str]


def parse_challenges(header: str) -> list[Challenge]:
    challenges = []
    parameters: dict[str, str] = {}
    for word in _WORD.finditer(header):
        name, quoted, bare, more_follows = word.groups()
        if quoted is not None:
            parameters[name.lower()] = re.sub(r"\\(.)", r"\1", quoted)
        elif bare is not None:
            parameters[name.lower()] = bare
        elif more_follows:
            parameters = {}
            challenges.append(Challenge(name.lower(), parameters))
        else:  # Perhaps only the end of `scope=repository:a:pull,push`, so later parameters are not its own.
            challenges.append(Challenge(name.lower(), {}))
    return challenges
