"""How a command ends: its result on the terminal, as JSON, and to GitHub Actions."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from traingate.cli.options import print_json
from traingate.model.result import EXIT_CODES, Result
from traingate.model.verdict import Status
from traingate.reports import github
from traingate.reports.terminal import print_result
from traingate.reports.text import plain

if TYPE_CHECKING:
    from traingate.runner.planning import RunPlan


def show_result(result: Result, folder: Path | None, as_json: bool, *, is_verdict: bool = True) -> int:
    """Returns the exit code. An installation that went well is no verdict on the tests."""
    if is_verdict or result.exit_code:
        github.publish(result, folder, sys.stderr)
    # The id of a detached run stands alone on standard output, for `RUN=$(traingate run --detach)`.
    print_result(result, folder, sys.stderr if as_json or result.is_running else sys.stdout)
    if as_json:
        print_json(result)
    elif result.is_running:
        click.echo(result.id)
    return result.exit_code


def show_scripts(plan: "RunPlan", as_json: bool) -> int:
    """`--dry-run`. Headings are comments, so that manifests can be piped on. Returns the exit code."""
    from traingate.runner.planning import scripts_of

    scripts = [{"name": job.name, "target": job.target_name, "plan": text} for job, text in scripts_of(plan)]
    for test in plan.settled:
        click.echo(plain(f"{test.name}: {test.status}: {test.reason}"), err=True)
    if not scripts:
        click.echo(plain(plan.no_tests_called_for or "No test would run."), err=True)
    if as_json:
        print_json({"tests": scripts})
    else:
        for script in scripts:
            click.echo(plain(f"# {script['name']!r} on {script['target']!r}"))
            click.echo(script["plan"].rstrip("\n") + "\n")
    return 0 if scripts or plan.no_tests_called_for else EXIT_CODES[Status.SKIPPED]
