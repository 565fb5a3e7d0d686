"""Commands that only look."""

import gc
import re
import sys
from typing import Annotated

import typer

from runmgr.cli import views
from runmgr.cli.app import CheckpointName, Json, Root, RunName, app, complete_runs
from runmgr.commands import reports
from runmgr.config import urls
from runmgr.messages import printable
from runmgr.store.paths import runs_root

PANEL = "Look"


def _finish_with(text: str) -> None:
    print(text)
    gc.freeze()  # Or a tenth of the command's time goes to collecting garbage as Python exits.


def _shown(place: object) -> str:
    return str(urls.parse(str(place)) or place)


@app.command(rich_help_panel=PANEL)
def ls(
    url: Annotated[
        str | None, typer.Argument(metavar="[URL]", help="List a mirror, not this disk.")
    ] = None,
    sort: Annotated[str | None, typer.Option(metavar="METRIC", help="Best first.")] = None,
    reverse: Annotated[bool, typer.Option("--reverse", help="Turn the order round.")] = False,
    json: Json = False,
    root: Root = None,
) -> None:
    """List the runs, with the hyperparameters in which they differ."""
    runs = reports.ls(url, sort=sort, reverse=reverse, root=root)
    where = _shown(url or runs_root(root))
    empty = printable(f"No runs under {where}. Start one: runmgr launch NAME")
    _finish_with(views.as_json(runs) if json else views.runs_table(runs, sort) if runs else empty)


@app.command(rich_help_panel=PANEL)
def history(run: RunName, json: Json = False, root: Root = None) -> None:
    """List a run's checkpoints."""
    found = reports.history(run, root=root)
    empty = printable(f"{_shown(run)} has no checkpoint yet.")
    _finish_with(views.as_json(found) if json else views.history_table(found) if found else empty)


@app.command(rich_help_panel=PANEL)
def show(run: RunName, json: Json = False, root: Root = None) -> None:
    """Show a run's attempts and curves."""
    report = reports.show(run, root=root)
    _finish_with(views.as_json(report) if json else views.run_page(report))


@app.command(rich_help_panel=PANEL)
def diff(a: CheckpointName, b: CheckpointName, json: Json = False, root: Root = None) -> None:
    """Show how two runs, or two checkpoints, differ."""
    from runmgr.commands.diff import diff

    report = diff(a, b, root=root)
    print(views.as_json(report) if json else views.diff_page(report))


@app.command(rich_help_panel=PANEL)
def logs(
    run: RunName,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the run ends.")
    ] = False,
    rank: Annotated[int, typer.Option(min=0, help="Whose output.")] = 0,
    slurm: Annotated[bool, typer.Option("--slurm", help="The batch job's own log.")] = False,
    root: Root = None,
) -> None:
    """Print the output of a run's attempts."""
    from runmgr.commands.logs import logs

    for text in logs(run, follow=follow, rank=rank, slurm=slurm, root=root):
        sys.stdout.write(re.sub(r"[^\n\r\t]+", lambda match: printable(match[0]), text))
        sys.stdout.flush()


@app.command(rich_help_panel=PANEL)
def board(
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN]...", help="By default, all.", autocompletion=complete_runs),
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="By default, the first free one from 6006.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    root: Root = None,
) -> None:
    """Serve TensorBoard."""
    from runmgr.commands.upkeep import board

    raise typer.Exit(1 if board(runs or (), port=port, host=host, root=root) else 0)
