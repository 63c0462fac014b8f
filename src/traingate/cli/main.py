"""The `traingate` command."""

import gc
import importlib
import os
import sys

import click

from traingate.model.errors import TraingateError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="traingate", message="traingate %(version)s")
def traingate() -> None:
    """Run training tests, and say whether they really trained.

    Start with `traingate init --example`, then `traingate run`.

    Exit codes: 0 passed, 1 failed, 2 wrong usage, 3 no verdict, 5 nothing ran.
    """


def _add_commands() -> None:
    for name in os.listdir(os.path.join(os.path.dirname(__file__), "commands")):
        if name.endswith(".py") and not name.startswith("_"):
            for command in importlib.import_module(f"traingate.cli.commands.{name[:-3]}").COMMANDS:
                traingate.add_command(command)


_add_commands()


def main() -> None:
    gc.set_threshold(50_000)  # imports make many objects and little garbage
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # a test's name must not crash an ASCII terminal
    try:
        sys.exit(traingate.main(prog_name="traingate", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
    except TraingateError as error:
        _fail(str(error), error.exit_code)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), TraingateError.exit_code)
    except Exception as error:  # noqa: BLE001 - Python's own exit code, 1, would blame the code under test
        sys.excepthook(type(error), error, error.__traceback__)
        _fail("this is a bug in traingate, so there is no verdict.", TraingateError.exit_code)
    finally:
        _drop_closed_pipes()
        gc.freeze()  # else Python's exit would look through every object for garbage


def _drop_closed_pipes() -> None:
    """Python's own last flush would fail on one, and turn the verdict's exit code into 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _fail(message: str, exit_code: int) -> None:
    from traingate.reports.text import plain

    click.echo(plain(f"traingate: {message}"), err=True)
    sys.exit(exit_code)
