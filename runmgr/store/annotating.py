"""Pinning, noting and scoring. None of it takes the lease, so it works beside a live writer."""

from runmgr.errors import CheckpointError
from runmgr.messages import failing_to
from runmgr.store import files, pruning
from runmgr.store.annotations import Annotations
from runmgr.store.manifest import Manifest


def pin(annotations: Annotations, manifest: Manifest) -> None:
    """Once this has returned, the checkpoint is there, and stays until it is unpinned."""
    folder, name = annotations.folder, manifest.name
    with failing_to(f"pin step {manifest.step} of {folder}"):
        annotations.write([annotations.line("pin", checkpoint=name)])
        pruning.protect(folder, name)
        if name in files.fresh_listing(folder.checkpoints):
            return
    unpin(annotations, name)
    raise CheckpointError(f"Step {manifest.step} of {folder} was pruned before it could be pinned.")


def unpin(annotations: Annotations, name: str) -> None:
    with failing_to(f"write to {annotations.folder}"):
        annotations.write([annotations.line("unpin", checkpoint=name)])


def note(annotations: Annotations, text: str) -> None:
    with failing_to(f"write to {annotations.folder}"):
        annotations.write([annotations.line("note", text=text)])


def score(annotations: Annotations, manifest: Manifest, metrics: dict[str, float]) -> None:
    """The score is kept even if the checkpoint has been pruned meanwhile."""
    with failing_to(f"add metrics to step {manifest.step} of {annotations.folder}"):
        fields = {"checkpoint": manifest.name, "step": manifest.step, "metrics": metrics}
        annotations.write([annotations.line("scores", **fields)])
        pruning.protect(annotations.folder, manifest.name)
