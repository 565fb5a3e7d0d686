"""Commands that start training. Each imports what it needs, so that the others start fast."""

from typing import Annotated

import typer

from runmgr.cli.app import (
    Again,
    AnyExperiment,
    Experiment,
    Keep,
    Name,
    Nproc,
    Overrides,
    Root,
    RunName,
    Sweep,
    app,
)
from runmgr.cli.table import TableColumn, render
from runmgr.config.experiment import FOLDER, available
from runmgr.errors import ConfigError
from runmgr.messages import number, printable, printable_lines

PANEL = "Train"


@app.command(rich_help_panel=PANEL)
def init(name: Annotated[str, typer.Argument(help="The experiment's name.")] = "first") -> None:
    """Write a first experiment into ./experiments."""
    from runmgr.commands.init import init

    print("Wrote {} and {}.".format(*init(name)))
    print(f"Train it:  runmgr launch {name}")


@app.command(rich_help_panel=PANEL)
def launch(
    experiment: AnyExperiment = None,
    overrides: Overrides = None,
    name: Name = None,
    sweep: Sweep = None,
    nproc: Nproc = 1,
    test: Annotated[bool, typer.Option("--test", help="Run a Solver in test mode.")] = False,
    checkpoint: Annotated[
        str | None, typer.Option(help="The checkpoint to test. By default, the best.")
    ] = None,
    root: Root = None,
    again: Again = False,
    keep: Keep = False,
) -> None:
    """Start an experiment's run, or resume it. Without NAME, list the experiments."""
    if (checkpoint and not test) or (test and (sweep or nproc > 1)):
        raise ConfigError(
            "--checkpoint needs --test, and --test cannot be combined with --sweep or --nproc."
        )
    if experiment is None:
        found = available()
        table = [
            TableColumn("experiment", list(found)),
            TableColumn("file", list(map(str, found.values()))),
        ]
        print(render(table) if found else f"No experiments in ./{FOLDER}. Write one: runmgr init")
    elif test:
        from runmgr.commands.evaluate import evaluate

        results = evaluate(experiment, overrides or (), name=name, checkpoint=checkpoint, root=root)
        for metric, value in results.items():
            print(printable(f"{metric} = {number(value)}"))
    else:
        from runmgr.commands.launch import launch

        launch(
            experiment,
            overrides or (),
            name=name,
            sweep=sweep or (),
            nproc=nproc,
            root=root,
            again=again,
            keep=keep,
        )


@app.command(rich_help_panel=PANEL)
def resume(
    run: RunName,
    overrides: Overrides = None,
    frozen: Annotated[
        bool, typer.Option("--frozen", help="Run the copy of the source that submit made.")
    ] = False,
    nproc: Nproc = 1,
    root: Root = None,
) -> None:
    """Resume a run with its stored hyperparameters, and with any changes that you give."""
    from runmgr.commands.launch import resume

    resume(run, overrides or (), frozen=frozen, nproc=nproc, root=root)


@app.command(rich_help_panel=PANEL)
def stop(run: RunName, root: Root = None) -> None:
    """Ask a run to save and end, here or on Slurm. It is not requeued."""
    from runmgr.commands.stop import stop

    print(printable(f"{run} is {'stopped' if stop(run, root=root) else 'not running'}."))


@app.command(rich_help_panel=PANEL)
def rehearse(
    experiment: Experiment,
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(help="How many steps to compare.")] = 18,
) -> None:
    """Show whether an experiment resumes exactly. Exits 0 only if it does."""
    from runmgr.commands.rehearse import rehearse

    verdict = rehearse(experiment, overrides or (), steps=steps)
    print(printable_lines(verdict.text))
    raise typer.Exit(0 if verdict.outcome == "exact" else 1)
