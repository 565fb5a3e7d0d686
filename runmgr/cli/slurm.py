"""Commands for Slurm."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from runmgr.cli.app import Again, DryRun, Experiment, Keep, Name, Overrides, Root, Sweep, app
from runmgr.config.scalars import typed
from runmgr.messages import printable, printable_lines
from runmgr.store.paths import shown

PANEL = "Slurm"
_OUTCOMES = {
    "submitted": "{run}: submitted as job {job}",
    "queued": "{run} is already queued, as job {job}.",
    "running": "{run} is already running.",
    "finished": "{run} is already finished.",
}


@app.command(rich_help_panel=PANEL)
def submit(
    experiment: Experiment,
    overrides: Overrides = None,
    name: Name = None,
    sweep: Sweep = None,
    nodes: Annotated[int | None, typer.Option(min=1, help="How many nodes.")] = None,
    gpus: Annotated[str | None, typer.Option(help="GPUs on each node; one rank for each.")] = None,
    time: Annotated[
        str | None, typer.Option(help="Each job's time limit, such as 4:00:00.")
    ] = None,
    partition: Annotated[str | None, typer.Option(help="The partition.")] = None,
    account: Annotated[str | None, typer.Option(help="The account.")] = None,
    sbatch: Annotated[
        list[str] | None, typer.Option(metavar="OPTION[=VALUE]", help="Any other option of sbatch.")
    ] = None,
    setup: Annotated[
        list[str] | None, typer.Option(metavar="LINE", help="Shell code to run before training.")
    ] = None,
    signal: Annotated[
        str | None,
        typer.Option(help="The signal that warns of the time limit: USR1, USR2 or TERM."),
    ] = None,
    lead_time: Annotated[
        str | None, typer.Option(help="How long before the time limit that signal is sent.")
    ] = None,
    freeze: Annotated[
        bool, typer.Option(help="Run a copy of the source, so that later edits do not affect it.")
    ] = True,
    refresh_code: Annotated[
        bool, typer.Option("--refresh-code", help="Replace that copy with the current source.")
    ] = False,
    dry_run: DryRun = False,
    root: Root = None,
    again: Again = False,
    keep: Keep = False,
) -> None:
    """Queue a run on Slurm, to be requeued until it is finished. NAME may also be a run."""
    from runmgr.commands.submit import submit

    flags: dict[str, object] = {
        "nodes": nodes,
        "gpus-per-node": gpus,
        "time": time,
        "setup": setup or None,
        "partition": partition,
        "account": account,
        "signal": signal,
        "lead_time": typed(lead_time or ""),
    }
    options = {key: value for key, value in flags.items() if value is not None}
    for option, equals, value in (each.lstrip("-").partition("=") for each in sbatch or ()):
        options[option] = value if equals else True
    results = submit(
        experiment,
        overrides or (),
        name=name,
        sweep=sweep or (),
        slurm=options,
        freeze=freeze,
        refresh_code=refresh_code,
        dry_run=dry_run,
        again=again,
        keep=keep,
        root=root,
    )
    for script in dict.fromkeys(each.script for each in results if each.outcome == "planned"):
        print(printable_lines(script) if sys.stdout.isatty() else script, end="")
    for each in results:
        if line := _OUTCOMES.get(each.outcome):
            print(printable(line.format(run=shown(Path(each.path)), job=each.job)))


@app.command(rich_help_panel=PANEL)
def requeue(
    run: Annotated[str | None, typer.Argument(help="By default, the run of this job.")] = None,
    status: Annotated[int | None, typer.Option(help="The exit status of srun.")] = None,
    if_out_of_time: Annotated[
        bool,
        typer.Option(
            "--if-out-of-time", help="Requeue only if the job has reached its time limit."
        ),
    ] = False,
    root: Root = None,
) -> None:
    """In a batch script of your own: requeue the job if its run was interrupted."""
    from runmgr.commands.requeue import requeue

    requeue(run, status=status, if_out_of_time=if_out_of_time, root=root)
