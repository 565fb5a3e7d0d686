"""`verify`, `prune` and `board`."""

import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from runmgr.checkpoint import Checkpoint, find_checkpoint, names_checkpoint
from runmgr.config.settings import read_settings
from runmgr.errors import ConfigError, DamagedCheckpointError, RunError
from runmgr.messages import failing_to
from runmgr.mirror import joining
from runmgr.store import catalog, commit, files
from runmgr.store.claim import claimed
from runmgr.store.paths import PathLike, all_runs, find_run, runs_root
from runmgr.store.snapshot import read_snapshot


def verify(run: PathLike, *, root: PathLike | None = None) -> dict[Path, str | None]:
    """What is wrong with each checkpoint of a run, oldest first; None for a sound one."""
    results: dict[Path, str | None] = {}
    if names_checkpoint(run, root):
        checkpoints = [find_checkpoint(run, root)]
    else:
        found = catalog.scan(find_run(run, root))
        checkpoints = [Checkpoint(*entry) for entry in found.entries]
        results |= {path: str(error) for path, error in found.broken.items()}
    for checkpoint in checkpoints:
        try:
            checkpoint.verify()
            results[checkpoint.path] = None
        except RunError as error:
            if checkpoint.path.exists():  # Else a live writer has pruned it meanwhile.
                results[checkpoint.path] = str(error)
    return dict(
        sorted(results.items(), key=lambda item: (len(item[0].name.split("_")[0]), item[0].name))
    )


def prune(run: PathLike, *, dry_run: bool = False, root: PathLike | None = None) -> list[Path]:
    """Apply the run's retention settings now, to its mirror too. Returns what was removed."""
    folder = find_run(run, root)
    settings = read_settings(read_snapshot(folder) or {})
    if dry_run:
        return [entry.path for entry in commit.expired(catalog.scan(folder).entries, settings)]
    with claimed(folder) as claim:
        expired = commit.expired(claim.entries, settings)
        try:
            for entry in claim.entries if expired else ():
                if entry not in expired:
                    Checkpoint(*entry).verify()
        except DamagedCheckpointError as error:
            raise DamagedCheckpointError(
                f"{error} It is one to be kept, so nothing was pruned."
            ) from None
        with failing_to(f"prune {folder}"):
            files.remove([entry.path for entry in expired], claim.lease.check)
        claim.rescan()
        joining.update(claim)
    return [entry.path for entry in expired]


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
