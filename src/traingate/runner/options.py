"""What a run was asked to do: the flags of `traingate run`."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from traingate.model.units import Arch

if TYPE_CHECKING:
    from traingate.suite import CiEvent


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    names: Sequence[str] = ()
    marks: str | None = None
    exclude: Sequence[str] = ()
    event: "Callable[[Path], CiEvent] | None" = None
    file: Path | None = None
    command: Sequence[str] = ()  # run this, with no suite file
    overrides: Sequence[str] = ()
    target: str | None = None
    arch: Arch | None = None
    jobs: int | None = None
    repeat: int = 1
    fail_fast: bool = False
    no_skips: bool = False
    detach: bool = False
    against: str | None = None
    out: Path | None = None
    only: Literal["install", "prepare"] | None = None  # stop after these

    def rerun_flags(self) -> list[str]:
        """The flags that running one of the tests again must repeat."""
        given = {"-f": self.file, "--target": self.target, "--arch": self.arch, "--against": self.against}
        flags = [word for flag, value in given.items() if value for word in (flag, str(value))]
        return flags + [word for override in self.overrides for word in ("--set", override)]


def rerun_command(name: str, flags: Sequence[str], command: Sequence[str]) -> str:
    return shlex.join(["traingate", "run", *([*flags, "--", *command] if command else [name, *flags])])
