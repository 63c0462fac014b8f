"""`traingate check`."""

from pathlib import Path

import click

from traingate.cli import options


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...", type=click.Path(readable=False))
@click.option(
    "--exit-code", type=int, metavar="N", help="What the job exited with. Without it, the log's end must tell."
)
@click.option("--baseline", metavar="FILE", type=click.Path(readable=False), help="Compare with these recorded runs.")
@options.overrides
@options.out
@options.json_flag
def check(
    paths: tuple[str, ...],
    exit_code: int | None,
    baseline: str | None,
    overrides: tuple[str, ...],
    out: Path | None,
    as_json: bool,
) -> int:
    """Judge logs, metric files or folders that already exist.

    Each PATH is one test, and - is standard input. Nothing is written without --out.
    """
    from traingate.analysis.check import check as check_paths
    from traingate.cli.showing import show_result

    result = check_paths(paths, exit_code=exit_code, baseline=baseline, overrides=overrides, out=out)
    return show_result(result, out.absolute() if out else None, as_json)


COMMANDS = [check]
