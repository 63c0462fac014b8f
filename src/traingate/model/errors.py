"""Errors that reach the user as a message and an exit code, never as a traceback."""

import difflib
from collections.abc import Iterable

from traingate.model.causes import Cause


class TraingateError(Exception):
    """Something that the user can act on. The message says where, what, and what to do."""

    exit_code = 3


class UsageError(TraingateError):
    """A wrong command line, suite file or baseline. Nothing was started."""

    exit_code = 2


class InfrastructureError(TraingateError):
    """A machine, a scheduler, a tool or a disk failed, so there is no verdict."""

    def __init__(self, message: str, cause: Cause | None = None, *, permanent: bool = True) -> None:
        super().__init__(message)
        self.cause = cause
        self.permanent = permanent


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the nearest choice, with a leading space, or nothing."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
