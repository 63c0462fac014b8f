"""`report`: one set of reports from several runs."""

from pathlib import Path

import click

from traingate.cli import options


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option(
    "--out",
    required=True,
    type=click.Path(path_type=Path, readable=False),
    metavar="DIR",
    help="The folder for the reports, and for copies of the runs' logs and outputs.",
)
@options.suite_file
@options.json_flag
def report(runs: tuple[str, ...], out: Path, file: Path | None, as_json: bool) -> None:
    """Merge runs into one set of reports.

    RUN is an id or a run folder, such as a leg of a CI matrix. One that is missing, damaged or unfinished counts as
    an error. The exit code is that of the merged verdict.
    """
    import sys

    from traingate.analysis.merge import merge_runs
    from traingate.cli.showing import show_result

    result, folder = merge_runs(runs, out, options.project_root(file))
    sys.exit(show_result(result, folder.path, as_json))


COMMANDS = [report]
