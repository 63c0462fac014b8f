"""`pin`, `install` and `prepare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from traingate.cli import options
from traingate.cli.event_options import event_options

if TYPE_CHECKING:
    from traingate.model.units import Arch

_SAID = {
    "written": "written",
    "fits": "fits its inputs",
    "stale": "no longer fits its inputs. Run `traingate pin`.",
    "missing": "is missing. Run `traingate pin`.",
    "conflict": "can't be made",
    "error": "can't be made",
}


@click.command()
@click.option(
    "--arch",
    "archs",
    type=click.Choice(options.ARCHS),
    multiple=True,
    envvar="TRAINGATE_ARCH",
    help="Pin for this architecture; may be repeated. Default: those that are named, locked or in use.",
)
@click.option("--check", is_flag=True, help="Write nothing; exit 1 if a lock no longer fits its inputs.")
@click.option("--upgrade", is_flag=True, help="Take the newest versions that fit, rather than keeping the locked ones.")
@options.suite_file
@options.json_flag
def pin(archs: "tuple[Arch, ...]", check: bool, upgrade: bool, file: Path | None, as_json: bool) -> int:
    """Write a lock for each environment and architecture."""
    if check and upgrade:
        raise click.UsageError("Choose one of --check and --upgrade.")
    from traingate.reports.text import plain
    from traingate.runner import pinning
    from traingate.suite import find_suite, load_suite

    done = []
    for one in pinning.pin(load_suite(find_suite(file)), archs, check=check, upgrade=upgrade):
        done.append(one)
        click.echo(plain(f"{one.lock}: {_SAID[one.status]}\n{one.detail}".rstrip()), err=as_json)
    if as_json:
        options.print_json({"locks": done})
    statuses = {one.status for one in done}
    return 1 if statuses & {"stale", "missing", "conflict"} else 3 if "error" in statuses else 0


def _provide(only: Literal["install", "prepare"], as_json: bool, flags: dict[str, Any]) -> int:
    from traingate.runner.options import RunOptions
    from traingate.runner.provision import is_provided

    asked = RunOptions(**flags, only=only)
    if not (as_json or asked.event) and is_provided(asked, only):
        click.echo(f"Nothing to {only}: all is up to date.")
        return 0

    from traingate.cli.showing import show_result
    from traingate.reports.terminal import watching
    from traingate.runner.planning import plan_run
    from traingate.runner.run import execute, labels_of

    plan = plan_run(asked)
    with watching(labels_of(plan), echo=True) as observer:
        finished = execute(plan, observer)
    return show_result(finished.result, finished.folder.path, as_json, is_verdict=False)


@click.command()
@options.selection
@event_options
@options.suite_file
@options.target
@options.arch
@options.json_flag
def install(as_json: bool, **flags: Any) -> int:
    """Build the tests' environments, where they aren't built yet."""
    return _provide("install", as_json, flags)


@click.command()
@options.selection
@event_options
@options.suite_file
@options.target
@options.arch
@options.json_flag
def prepare(as_json: bool, **flags: Any) -> int:
    """Fetch the tests' data, where it is missing or out of date.

    A test's `prepare` runs in its environment, so that is installed first.
    """
    return _provide("prepare", as_json, flags)


COMMANDS = [pin, install, prepare]
