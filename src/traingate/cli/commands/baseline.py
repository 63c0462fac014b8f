"""`baseline record` and `baseline from`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from traingate.cli import options
from traingate.cli.event_options import event_options


@click.group()
def baseline() -> None:
    """Write the baselines that runs are compared with."""


@baseline.command()
@options.selection
@event_options
@options.suite_file
@options.overrides
@options.target
@options.arch
@click.option("--runs", "repeat", type=click.IntRange(1, 100), default=5, metavar="N", help="Runs a test. Default: 5.")
@click.option("-j", "--jobs", type=click.IntRange(min=1), metavar="N", help="Run at most N at once.")
@options.json_flag
def record(as_json: bool, **flags: Any) -> int:
    """Run tests and write their baselines.

    A test is recorded only if all its runs pass. What it needs is run, but not recorded.
    """
    from traingate.model.result import EXIT_CODES, overall
    from traingate.reports.terminal import print_result, watching
    from traingate.runner.options import RunOptions
    from traingate.runner.record import plan_recording, write_baselines
    from traingate.runner.run import execute, labels_of

    recording = plan_recording(RunOptions(**flags))
    with watching(labels_of(recording.plan), echo=False) as observer:
        finished = execute(recording.plan, observer)
    if finished.result.exit_code:
        print_result(finished.result, finished.folder.path, sys.stderr)
    written = list(write_baselines(recording, finished))
    if as_json:
        options.print_json({"run_id": finished.result.id, "tests": written})
    else:
        for one in written:
            _say(f"{one.name}: " + (f"wrote {one.file}" if one.file else f"not recorded: {one.reason}"), one.changes)
    if recording.plan.no_tests_called_for:
        click.echo("The event calls for no tests, so nothing was recorded.", err=True)
        return 0
    return finished.result.exit_code or EXIT_CODES[overall(one.status for one in written)]


@baseline.command("from")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="The baseline.",
)
@click.option("--test", metavar="NAME", help="Which test to take from runs that have several.")
@options.overrides
@options.json_flag
def from_paths(
    paths: tuple[str, ...], output: Path, test: str | None, overrides: tuple[str, ...], as_json: bool
) -> None:
    """Write a baseline from logs or runs that exist.

    Each PATH is a log, a metric file, a folder of those, a run folder or a run's id.
    """
    from traingate.analysis.baseline import baseline_from

    changes = baseline_from(paths, output, options.project_root(), test, overrides)
    if as_json:
        options.print_json({"file": str(output), "changes": changes})
    else:
        _say(f"wrote {output}", changes)


def _say(heading: str, lines: Sequence[str]) -> None:
    from traingate.reports.text import one_line, plain

    click.echo(plain("\n  ".join(map(one_line, (heading, *lines)))))


COMMANDS = [baseline]
