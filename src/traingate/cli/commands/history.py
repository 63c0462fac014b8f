"""`history`, `compare` and `prune`: the runs that a checkout has kept."""

import sys
from pathlib import Path

import click

from traingate.cli import options


@click.command()
@click.argument("test", required=False)
@options.suite_file
@options.json_flag
def history(test: str | None, file: Path | None, as_json: bool) -> None:
    """Show each test's trend, flakiness and shifts.

    With TEST, each of its runs is listed too.
    """
    from traingate.analysis.history import histories
    from traingate.reports.trend import print_histories

    found = histories(options.project_root(file), test)
    if as_json:
        options.print_json({"tests": found})
    elif found:
        print_histories(found, sys.stdout, each_run=test is not None)
    else:
        click.echo("There are no results yet. Start with `traingate run`.")


@click.command()
@click.argument("first", metavar="RUN")
@click.argument("second", metavar="RUN")
@options.suite_file
@options.json_flag
def compare(first: str, second: str, file: Path | None, as_json: bool) -> None:
    """Show two runs side by side.

    RUN is an id or a run folder.
    """
    from traingate.analysis.compare import compare
    from traingate.reports.comparison import print_comparison
    from traingate.store.runs import RunFolder

    root = options.project_root(file)
    runs = compare(RunFolder.find(root, first), RunFolder.find(root, second))
    if as_json:
        options.print_json(runs)
    else:
        print_comparison(runs, sys.stdout)


@click.command()
@click.option("--keep", type=click.IntRange(min=0), metavar="N", help="Keep the newest N runs.")
@click.option("--older-than", type=click.IntRange(0, 100_000), metavar="DAYS", help="Keep the runs of the last DAYS.")
@click.option("--dry-run", is_flag=True, help="Only list what would be deleted.")
@options.suite_file
def prune(keep: int | None, older_than: int | None, dry_run: bool, file: Path | None) -> None:
    """Delete old runs, and their part of the history."""
    from traingate.store.prune import delete, old_runs

    if keep is None and older_than is None:
        raise click.UsageError("Say which runs to keep: --keep N, --older-than DAYS, or both.")
    verb = "would delete" if dry_run else "deleted"
    count = size = 0
    for run in old_runs(options.project_root(file), keep, older_than):
        if run.in_use:
            click.echo(f"kept {run.id}: it has not ended; see `traingate wait` and `traingate cancel`")
            continue
        if not dry_run:
            delete(run)
        click.echo(f"{verb} {'only the link to the --out folder of ' if run.is_link else ''}{run.id}")
        count, size = count + 1, size + run.size
    click.echo(f"{verb} {count} run{'' if count == 1 else 's'}, {size / 2**20:.1f} MiB")


COMMANDS = [history, compare, prune]
