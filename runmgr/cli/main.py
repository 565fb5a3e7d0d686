"""The entry point: errors become messages and exit statuses."""

import copy
import gc
import os
import signal
import sys
import traceback
import warnings
from typing import Annotated, Any

import typer

# In the order of the help page; importing a module registers its commands.
from runmgr.cli import training, reading, checkpoints, mirror, slurm  # noqa: F401  # isort: skip
from runmgr.cli.app import app
from runmgr.commands import parallel
from runmgr.credentials import Scrubbed
from runmgr.errors import ConfigError, RunError, RunWarning, Stopped
from runmgr.messages import notice
from runmgr.streams import reopen_closed
from runmgr.usercode import is_users_file
from runmgr.version import __version__

_QUICK = reading.ls, reading.history, reading.show, reading.plot


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"runmgr {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def _plain_warnings() -> None:
    standard = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *rest: Any, **options: Any) -> str:
        if issubclass(category, RunWarning):
            return f"runmgr: warning: {message}\n"
        return standard(message, category, *rest, **options)

    warnings.formatwarning = format_warning


def _users_line(error: BaseException) -> str | None:
    """The last line of the experiment's code that the error passed through, if any."""
    frames = traceback.extract_tb(error.__traceback__)
    calls = ("call_entry", "call_script")
    entry = next((i for i, frame in enumerate(frames) if frame.name in calls), len(frames))
    own = [frame for frame in frames[entry:] if is_users_file(frame.filename)]
    return f"{own[-1].filename}:{own[-1].lineno}" if own else None


def _bare_ls() -> typer.Typer:
    """No option, not even --help: Typer checks them with pydantic, which is slow to import."""
    bare = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": []},
        callback=lambda: None,
    )
    bare.command("ls")(lambda: reading.ls())
    return bare


def _app_for(arguments: list[str]) -> typer.Typer:
    """The commands that only print a report are typed often, so they should start quickly."""
    for each in app.registered_commands:
        if each.callback in _QUICK and arguments[:1] == [each.callback.__name__]:
            # They end too soon to need garbage collection, and they need no other command's parser.
            gc.disable()
            parallel.may_fork = True
            if arguments == ["ls"]:
                return _bare_ls()
            alone = copy.copy(app)
            alone.registered_commands = [each]
            return alone
    return app


def _seed_hashes() -> None:
    """Or `list(set(words))` has another order in each attempt. Python reads this only at its start.

    A program that calls `main` with other arguments than its own is not started again.
    """
    arguments = sys.argv[1:]
    if sys.orig_argv[-len(arguments) :] == arguments and not os.environ.get("PYTHONHASHSEED"):
        environment = os.environ | {"PYTHONHASHSEED": "0"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def main() -> None:
    if sys.argv[1:2] in (["launch"], ["resume"], ["rehearse"]):
        _seed_hashes()
    reopen_closed()
    _plain_warnings()
    # Escape the characters that the locale's encoding lacks, instead of failing.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    if sys.argv[1:2] in (["launch"], ["resume"]):  # A job's output goes into its run's folder.
        sys.stdout, sys.stderr = Scrubbed(sys.stdout), Scrubbed(sys.stderr)
    try:
        _app_for(sys.argv[1:])(prog_name="runmgr")
    except Stopped:
        # Slurm often sends SIGTERM twice, and the second must not change the exit status.
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)
        raise
    except RunError as error:
        line = _users_line(error)
        notice(f"error: {error}" + (f"\n(at {line})" if line else ""))
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except OSError as error:
        if _users_line(error):
            raise
        notice(f"error: {error}")
        sys.exit(1)
