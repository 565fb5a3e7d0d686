"""`verify`, `prune` and `board`."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from runmgr.checkpoint import Checkpoint, find_checkpoint, names_checkpoint
from runmgr.commands.pruning import chosen_runs, prune_run
from runmgr.errors import ConfigError, RunError
from runmgr.store import catalog
from runmgr.store.paths import PathLike, all_runs, find_run, runs_root
from runmgr.store.verifier import Verifier


def verify(run: PathLike, *, root: PathLike | None = None) -> dict[Path, str | None]:
    """What is wrong with each checkpoint of a run, oldest first; None for a sound one."""
    results: dict[Path, str | None] = {}
    if names_checkpoint(run, root):
        checkpoints = [find_checkpoint(run, root)]
    else:
        found = catalog.scan(find_run(run, root))
        checkpoints = [Checkpoint(*entry) for entry in found.entries]
        results |= {path: str(error) for path, error in found.broken.items()}
    verifier = Verifier()
    for checkpoint in checkpoints:
        try:
            checkpoint._verify(verifier)
            results[checkpoint.path] = None
        except RunError as error:
            if checkpoint.path.exists():  # Else a live writer has pruned it meanwhile.
                results[checkpoint.path] = str(error)
    return dict(
        sorted(results.items(), key=lambda item: (len(item[0].name.split("_")[0]), item[0].name))
    )


def prune(
    run: PathLike | Sequence[PathLike],
    *,
    keep_last: int | None = None,
    keep_best: int | None = None,
    only: str | None = None,
    where: Sequence[str] | str = (),
    dry_run: bool = False,
    root: PathLike | None = None,
) -> list[Path]:
    """Prune one run or several now, and their mirrors too. Returns what was removed.

    It goes by each run's settings. `keep_last` and `keep_best` each replace that one setting.
    `only` is "best" or "metrics", and drops even the last checkpoint of a finished run.
    """
    folders = chosen_runs([run] if isinstance(run, str | os.PathLike) else run, where, root)
    done = [prune_run(folder, keep_last, keep_best, only, dry_run) for folder in folders]
    return [path for each in done for path in each.removed]


def board(
    runs: Sequence[PathLike] = (),
    *,
    port: int | None = None,
    host: str = "127.0.0.1",
    root: PathLike | None = None,
) -> int:
    """Serve TensorBoard on these runs, or all, until it is interrupted. Returns its exit status."""
    if not runs and not all_runs(root):
        raise ConfigError(f"There are no runs under {runs_root(root)} yet.")
    # Links, since --logdir_spec has no way to quote a comma or a colon.
    with tempfile.TemporaryDirectory(prefix="runmgr-board-") as links:
        for folder in {each.path: each for each in (find_run(run, root) for run in runs)}.values():
            link = Path(links, folder.path.name)
            while link.is_symlink():
                link = link.with_name(f"{link.name}'")
            link.symlink_to(folder.tensorboard)
        logdir = links if runs else runs_root(root).absolute()
        command = [sys.executable, "-m", "tensorboard.main", f"--logdir={logdir}", f"--host={host}"]
        with subprocess.Popen(command + ([] if port is None else [f"--port={port}"])) as server:
            previous = signal.signal(signal.SIGTERM, lambda *_: server.terminate())
            try:
                return server.wait()
            finally:
                server.terminate()
                signal.signal(signal.SIGTERM, previous)
