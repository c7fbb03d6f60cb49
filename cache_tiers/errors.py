"""Failures that a user can act on. The message is one line: what failed, on what, and what to do next."""


class Error(Exception):
    """The base of every expected failure. Commands print it without a traceback."""


class NotFound(Error):
    """The thing asked for does not exist."""


class Denied(Error):
    """The other side refused our credentials. S3 also answers so for a missing key when we may not list."""


class Unavailable(Error):
    """A failure that may pass: a time-out, a throttle, a reset connection or a body that broke off."""


class Unreachable(Unavailable):
    """The other side was not reached, or something else answered for it: more often a wrong setting than an outage."""


class Damaged(Error):
    """Bytes do not match their digest, or do not parse."""


class Unsupported(Error):
    """A format, kernel feature or operation that this release or this machine does not have."""


def causes(error: BaseException) -> list[BaseException]:
    """Return the error and those that led to it, the innermost last."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain
