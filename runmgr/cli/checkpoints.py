"""Commands that look after checkpoints, or make new things from them."""

from pathlib import Path
from typing import Annotated

import typer

from runmgr.cli.app import (
    CheckpointName,
    DryRun,
    Module,
    NewName,
    Output,
    Overrides,
    Root,
    RunName,
    app,
    complete_runs,
)
from runmgr.messages import printable

PANEL = "Checkpoints"


@app.command(rich_help_panel=PANEL)
def verify(run: RunName, root: Root = None) -> None:
    """Check the hashes of a run's checkpoints. Exits 1 if one is damaged."""
    from runmgr.commands.upkeep import verify

    results = verify(run, root=root)
    for path, problem in results.items():
        print(printable(problem or f"{path.name} is sound."))
    if not results:
        print(printable(f"{run} has no checkpoint yet."))
    raise typer.Exit(1 if any(results.values()) else 0)


@app.command(rich_help_panel=PANEL)
def prune(run: RunName, dry_run: DryRun = False, root: Root = None) -> None:
    """Remove the checkpoints that the run's settings do not keep."""
    from runmgr.commands.upkeep import prune

    verb = "Would remove" if dry_run else "Removed"
    lines = [f"{verb} {path.name}" for path in prune(run, dry_run=dry_run, root=root)]
    print("\n".join(lines) or "Nothing to remove.")


@app.command(rich_help_panel=PANEL)
def fork(
    checkpoint: CheckpointName, name: NewName, overrides: Overrides = None, root: Root = None
) -> None:
    """Make a new run that carries on from a checkpoint."""
    from runmgr.commands.fork import fork

    run = fork(checkpoint, overrides or (), name=name, root=root)
    print(printable(f"{run._folder}: forked at step {run.step}"))
    print(printable(f"Train it:  runmgr resume {run._folder.argument()}"))


@app.command(rich_help_panel=PANEL)
def average(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="RUN | CKPT...", help="A run, or checkpoints.", autocompletion=complete_runs
        ),
    ],
    output: Output,
    last: Annotated[int | None, typer.Option(metavar="N", help="The run's last N.")] = None,
    best: Annotated[int | None, typer.Option(metavar="N", help="The run's best N.")] = None,
    module: Module = None,
    root: Root = None,
) -> None:
    """Write the mean weights of several checkpoints."""
    from runmgr.commands.weights import average

    average(sources, output, last=last, best=best, module=module, root=root)
    print(printable(f"Wrote {output}."))


@app.command(rich_help_panel=PANEL)
def export(
    checkpoint: CheckpointName, output: Output, module: Module = None, root: Root = None
) -> None:
    """Write a checkpoint's weights as a file, or as a folder for from_pretrained or peft."""
    from runmgr.commands.weights import export

    export(checkpoint, output, module=module, root=root)
    print(printable(f"Wrote {output}."))


@app.command("import", rich_help_panel=PANEL)
def import_(
    source: Annotated[Path, typer.Argument(help="A checkpoint file, or a folder of them.")],
    name: NewName,
    root: Root = None,
) -> None:
    """Make a run of another project's checkpoints."""
    from runmgr.commands.importing import import_run

    run = import_run(source, name=name, root=root)
    *older, latest = run.checkpoints()
    print(printable(f"{run._folder}: imported {len(older) + 1}, the latest at step {latest.step}"))
    print(printable(f"It holds: {', '.join(latest._manifest.objects)}"))
