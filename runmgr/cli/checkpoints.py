"""Commands that look after checkpoints, or make new things from them."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
    Where,
    app,
    complete_runs,
)
from runmgr.errors import ConfigError, RunError
from runmgr.messages import listed, notice, printable, size
from runmgr.store.paths import RunFolder, shown

if TYPE_CHECKING:
    from runmgr.commands.pruning import Pruned

PANEL = "Checkpoints"
AllowNan = Annotated[bool, typer.Option("--allow-nan", help="Even if weights are NaN or infinite.")]
Runs = Annotated[
    list[str],
    typer.Argument(
        metavar="RUN...", help="Names, paths or patterns.", autocompletion=complete_runs
    ),
]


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
def prune(
    run: Runs,
    keep_last: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Keep only the last N, the best and the pinned."),
    ] = None,
    keep_best: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Keep only the best N, the last and the pinned."),
    ] = None,
    only: Annotated[
        str | None,
        typer.Option(metavar="best|metrics", help="Of a finished run, keep not even the last."),
    ] = None,
    where: Where = None,
    dry_run: DryRun = False,
    root: Root = None,
) -> None:
    """Remove the checkpoints that the runs' settings, or these options, do not keep."""
    from runmgr.commands.pruning import chosen_runs, prune_run
    from runmgr.store.pruning import freed

    folders, done, failures = chosen_runs(run, where or (), root), [], []
    for folder in folders:
        try:
            done.append(pruned := prune_run(folder, keep_last, keep_best, only, dry_run))
        except RunError as error:
            if len(folders) == 1:
                raise
            notice(f"error: {error}")
            failures.append(folder)
        else:
            print("\n".join(map(printable, _account(folder, pruned, dry_run))), flush=True)
    if len(folders) > 1:
        total = size(freed(file for each in done for file in each.files))
        print(f"In all, {total} {'would be freed' if dry_run else 'freed'}.")
    if failures:
        raise RunError(f"These runs were not pruned: {listed(failures)}.")


def _account(folder: RunFolder, pruned: "Pruned", dry_run: bool) -> Iterator[str]:
    from runmgr.store.pruning import freed

    yield from (
        f"{'Would remove' if dry_run else 'Removed'} {path.name}" for path in pruned.removed
    )
    for why, steps in pruned.spared.items():
        yield f"Not removed, as {why}: step {listed(steps)}"
    yield from (f"Your own files are kept in {shown(path)}" for path in pruned.user_files)
    if count := len(pruned.removed):
        outcome = f"{size(freed(pruned.files))} {'would be freed' if dry_run else 'freed'}"
        yield f"{folder}: {count} checkpoint{'s' * (count > 1)}, {outcome}."
    else:
        yield f"{folder}: Nothing to remove."


@app.command(rich_help_panel=PANEL)
def rm(
    run: Runs,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    root: Root = None,
) -> None:
    """Delete runs, on the disk and in their mirrors."""
    from runmgr.commands.moving import removable, remove
    from runmgr.store.usage import size_of

    doomed = removable(run, root)
    for folder, remote in reversed(doomed.items()):
        mirror = f", and its mirror {remote}" if remote else ""
        print(printable(f"{folder} ({size(size_of(folder))}){mirror}"))
    count = f"{len(doomed)} run{'s' * (len(doomed) > 1)}"
    if not (yes or sys.stdin.isatty()):
        raise ConfigError("Nothing was deleted. Without a terminal to ask on, pass --yes.")
    if not (yes or typer.confirm(f"Delete {count} for good?")):
        raise typer.Exit(1)
    for folder, remote in doomed.items():
        remove(folder, remote)
    print(f"Deleted {count}.")


@app.command(rich_help_panel=PANEL)
def mv(
    run: RunName, name: Annotated[str, typer.Argument(help="Its new name.")], root: Root = None
) -> None:
    """Rename a run, on the disk and in its mirror."""
    from runmgr.commands.moving import mv

    print(printable(f"{run} is now {mv(run, name, root=root)._folder}."))


@app.command(rich_help_panel=PANEL)
def pin(checkpoint: CheckpointName, root: Root = None) -> None:
    """Keep a checkpoint from ever being pruned."""
    from runmgr.commands.annotate import pin

    print(printable(f"Pinned {shown(pin(checkpoint, root=root).path)}"))


@app.command(rich_help_panel=PANEL)
def unpin(checkpoint: CheckpointName, root: Root = None) -> None:
    """Let a pinned checkpoint be pruned again."""
    from runmgr.commands.annotate import unpin

    print(printable(f"Unpinned {shown(unpin(checkpoint, root=root).path)}"))


@app.command(rich_help_panel=PANEL)
def note(
    run: RunName,
    text: Annotated[
        list[str], typer.Argument(metavar="TEXT", help='The remark. "" removes all remarks.')
    ],
    root: Root = None,
) -> None:
    """Add a remark to a run, for ls and show to print."""
    from runmgr.commands.annotate import note

    note(run, remark := " ".join(text), root=root)
    print(printable(f"Noted for {run}." if remark.strip() else f"Removed the notes of {run}."))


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
    allow_nan: AllowNan = False,
    root: Root = None,
) -> None:
    """Write the mean weights of several checkpoints."""
    from runmgr.commands.weights import average

    average(sources, output, last=last, best=best, module=module, allow_nan=allow_nan, root=root)
    print(printable(f"Wrote {output}."))


@app.command(rich_help_panel=PANEL)
def export(
    checkpoint: CheckpointName,
    output: Output,
    module: Module = None,
    trainable: Annotated[
        bool, typer.Option("--trainable", help="Leave out the frozen parameters.")
    ] = False,
    allow_nan: AllowNan = False,
    root: Root = None,
) -> None:
    """Write a checkpoint's weights as a file, or as a folder for from_pretrained or peft."""
    from runmgr.commands.weights import export

    export(checkpoint, output, module=module, trainable=trainable, allow_nan=allow_nan, root=root)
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
