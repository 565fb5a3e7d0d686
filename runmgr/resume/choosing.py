"""Finding the newest sound checkpoint. Rank 0 chooses, and every rank checks its share."""

from pathlib import Path

import torch

from runmgr.errors import DamagedCheckpointError
from runmgr.messages import failing_to, listed, warn
from runmgr.ranks.group import Ranks
from runmgr.ranks.lead import Role
from runmgr.store import catalog
from runmgr.store.claim import Claim
from runmgr.store.manifest import read_manifest
from runmgr.store.paths import shown
from runmgr.tracked.reader import Saved

_WAYS_ON = (
    "Bring a checkpoint back from a backup. To start over, move or delete the run's whole folder, "
    "or use another name."
)


def newest_sound(role: Role, ranks: Ranks, device: torch.device) -> Saved | None:
    """None only for a run that has no checkpoint, sound or damaged."""
    folder = role.folder

    def candidates() -> tuple[list[str], list[str]]:
        found = catalog.scan(folder, role.claim.id)
        if found.copies:
            names = listed(path.name for path in found.copies)
            warn(f"Ignoring {names} in {folder}: saved under another name, or by another run.")
        paths = [*(entry.path for entry in found.entries), *found.broken]
        newest_first = sorted((path.name for path in paths), key=catalog.sequence, reverse=True)
        return newest_first, [path.name for path in found.set_aside]

    def set_aside() -> None:
        role.claim.lease.check()
        for path, cause in damage.items():
            with failing_to(f"set {shown(path)} aside"):
                kept = catalog.set_aside(path)
            warn(f"{cause} It is kept as {kept.name}; going back to {name}.")
        if damage:
            role.claim.rescan()

    names, earlier = ranks.first(candidates)
    damage: dict[Path, str] = {}
    for name in names:
        try:
            saved = _read(folder.checkpoints / name, ranks, device)
        except DamagedCheckpointError as error:
            damage[folder.checkpoints / name] = str(error)
        else:
            ranks.first(set_aside)
            return saved
    if damage or earlier:
        causes = [*damage.values(), *(f"{name} was set aside before." for name in earlier)]
        raise DamagedCheckpointError(
            f"{folder} has no sound checkpoint:\n  " + "\n  ".join(causes) + f"\n{_WAYS_ON}"
        )
    return None


def vanished(claim: Claim) -> str | None:
    """For a run without checkpoints: the message, if its record shows that it had some."""
    attempts = claim.record.attempts
    if not (claim.record.lineage or any(each.has_saved or each.first_step for each in attempts)):
        return None
    step = max(max(each.first_step, each.last_step or 0) for each in attempts)
    progress = f", and had reached step {step}" if step else ""
    return (
        f"{claim.folder} has saved checkpoints{progress}, but they are gone from "
        f"{shown(claim.folder.checkpoints)}. It cannot train on; its metrics are kept.\n{_WAYS_ON}"
    )


def _read(path: Path, ranks: Ranks, device: torch.device) -> Saved:
    read: list[Saved] = []

    def read_share() -> None:
        advice = "This is not damage: nothing was changed, so try again once it can be read."
        with failing_to(f"read {shown(path)}", advice):
            read.append(Saved(path, read_manifest(path), ranks.rank, device))
            read[0].read_share(ranks.size)

    ranks.each(read_share)
    return read[0]
