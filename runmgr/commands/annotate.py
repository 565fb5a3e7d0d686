"""`pin`, `unpin` and `note`. They work while the run trains, and reach its mirror at once."""

import os

from runmgr.checkpoint import Checkpoint, find_checkpoint
from runmgr.errors import ConfigError
from runmgr.messages import listed, warn
from runmgr.mirror.annotations import send
from runmgr.store import annotating, catalog
from runmgr.store.annotations import read_annotations
from runmgr.store.paths import PathLike, find_run
from runmgr.store.record import read_record, status


def pin(checkpoint: PathLike, *, root: PathLike | None = None) -> Checkpoint:
    """Keep a checkpoint, on the disk and in the mirror, whatever the run's settings say."""
    found = find_checkpoint(checkpoint, root)
    annotations = found._annotations_of_run()
    annotating.pin(annotations, found._manifest)
    head, folder = send(annotations), annotations.folder
    is_lacking = head and found._manifest.name not in head.checkpoints
    if is_lacking and status(folder, read_record(folder)) != "running":
        warn(
            f"Step {found.step} of {folder} is pinned, but the mirror does not have that "
            "checkpoint. The next launch or resume from this folder sends it."
        )
    return found


def unpin(checkpoint: PathLike, *, root: PathLike | None = None) -> Checkpoint:
    """Leave a checkpoint to the run's settings again. The next save or `prune` may remove it."""
    found = find_checkpoint(checkpoint, root)
    annotations = found._annotations_of_run()
    entries = catalog.scan(annotations.folder).entries
    pinned = [Checkpoint(*entry) for entry in entries if entry.manifest.name in annotations.pins]
    chosen = [each for each in pinned if each._manifest.name == found._manifest.name]
    if os.fspath(checkpoint).endswith(f"@{found.step}"):  # A step can have several checkpoints.
        chosen = [each for each in pinned if each.step == found.step]
    if not chosen:
        steps = listed((each.step for each in pinned), 12)
        raise ConfigError(
            f"Step {found.step} of {annotations.folder} is not pinned. Pinned steps: {steps}."
        )
    for each in chosen:
        annotating.unpin(annotations, each._manifest.name)
    send(annotations)
    return chosen[-1]


def note(run: PathLike, text: str, *, root: PathLike | None = None) -> None:
    """Add a remark to a run. An empty text removes its remarks."""
    annotations = read_annotations(find_run(run, root))
    annotating.note(annotations, text.strip())
    send(annotations)
