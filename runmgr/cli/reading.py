"""The commands that read runs, and change nothing in them."""

import gc
import re
import sys
from pathlib import Path
from typing import Annotated

import typer

from runmgr.cli import listing, views
from runmgr.cli.app import CheckpointName, Json, MeanOver, Root, RunName, Where, app, complete_runs
from runmgr.commands import reports
from runmgr.commands.listing import listing as read_listing
from runmgr.config import urls
from runmgr.errors import ConfigError
from runmgr.messages import printable
from runmgr.store.paths import runs_root

PANEL = "Look"
Patterns = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="PATTERN",
        help="Names such as 'digits*', paths, or for ls a mirror's URL. By default, all runs.",
        autocompletion=complete_runs,
    ),
]
All = Annotated[bool, typer.Option("--all", help="Also the runs that a NAME.2 has superseded.")]


def _finish_with(text: str) -> None:
    print(text)
    # Otherwise a tenth of the command's time goes to collecting garbage as Python exits.
    gc.freeze()


def _shown(place: object) -> str:
    return str(urls.parse(str(place)) or place)


@app.command(rich_help_panel=PANEL)
def ls(
    url: Patterns = None,
    where: Where = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="The hyperparameters and metrics to show."),
    ] = None,
    mean_over: MeanOver = None,
    sort: Annotated[
        str | None, typer.Option(metavar="KEY", help="Order by this column, the best first.")
    ] = None,
    reverse: Annotated[bool, typer.Option("--reverse", help="Reverse the order.")] = False,
    all: All = False,
    csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    json: Json = False,
    root: Root = None,
) -> None:
    """List the runs, with the hyperparameters in which they differ."""
    if csv and json:
        raise ConfigError("Choose either --csv or --json.")
    table = read_listing(
        url or (), where or (), columns or (), mean_over or (), sort, reverse, root, all
    )
    if json:
        _finish_with(views.as_json(table.as_data()))
    elif csv:
        _finish_with(listing.as_csv(table))
    elif table.fields.runs:
        _finish_with(listing.as_text(table))
    elif not (url or where):  # Else a warning has said what matched nothing.
        print(printable(f"No runs under {runs_root(root)}. Start one: runmgr launch NAME"))


@app.command(rich_help_panel=PANEL)
def plot(
    patterns: Patterns = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="One chart for each. By default, the best_metric."),
    ] = None,
    where: Where = None,
    mean_over: MeanOver = None,
    x: Annotated[
        str, typer.Option("--x", metavar="NAME", help="step, epoch, time (in seconds) or a metric.")
    ] = "step",
    all: All = False,
    smooth: Annotated[
        float, typer.Option(metavar="WEIGHT", help="A moving average, such as 0.9. 0 is none.")
    ] = 0.0,
    log: Annotated[bool, typer.Option("--log", help="A log scale for the values.")] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .png, .svg or .pdf file, in place of the terminal."),
    ] = None,
    root: Root = None,
) -> None:
    """Draw the curves of several runs on one chart."""
    from runmgr.cli.chart import chart
    from runmgr.commands.plot import plot

    charts = plot(
        *patterns or (),
        metric=metric or (),
        where=where or (),
        mean_over=mean_over or (),
        x=x,
        all=all,
        smooth=smooth,
        log=log,
        output=output,
        root=root,
    )
    print(printable(f"Wrote {output}.") if output else "\n\n".join(map(chart, charts)))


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
        bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")
    ] = False,
    rank: Annotated[int, typer.Option(min=0, help="The rank whose output to print.")] = 0,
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
        typer.Argument(metavar="RUN", help="By default, all.", autocompletion=complete_runs),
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
