"""What `doctor` found, for a terminal. Unlike a table's cell, a remedy is never cut short."""

from collections.abc import Sequence
from typing import TextIO

from traingate.model.hardware import Probe
from traingate.reports.text import plain

_WIDTH = len("skipped  ")


def print_probes(probes: Sequence[Probe], stream: TextIO) -> None:
    for probe in probes:
        message = probe.message.replace("\n", "\n" + " " * (_WIDTH + 2))
        stream.write(plain(f"{probe.status:<{_WIDTH}}{probe.name}: {message}\n"))
    problems = sum(probe.status == "failed" for probe in probes)
    stream.write(f"\n{problems or 'No'} problem{'s' * (problems != 1)}.\n")
