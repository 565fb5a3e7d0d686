"""Bringing a run's folder up to date with its mirror."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runmgr.errors import DamagedCheckpointError
from runmgr.messages import failing_to, listed, notice, size, warn
from runmgr.mirror import layout, own_files, shared, sides
from runmgr.mirror.offer import log_sizes
from runmgr.mirror.sides import Side, identity
from runmgr.mirror.stores import StoreError
from runmgr.mirror.view import MirrorView
from runmgr.store import catalog, files, logs, retention
from runmgr.store.catalog import Entry
from runmgr.store.claim import Claim
from runmgr.store.pruner import stored_rules
from runmgr.store.verifier import Verifier


class Fetcher:
    """What has been downloaded for one folder. It is kept from one try to the next."""

    def __init__(self, claim: Claim, scratch: Path) -> None:
        self._claim = claim
        self._folder = claim.folder
        self._scratch = scratch
        self._staged: dict[object, Entry] = {}
        self._verifier = Verifier()
        self._checked: dict[Path, str | None] = {}  # What is wrong with checkpoints on the disk.

    def local_side(self, verify: bool) -> Side:
        entries = list(self._claim.entries)
        while verify and entries and self._damage_of(entries[-1]):
            entries.pop()
        return sides.on_disk(self._folder, self._claim.record, entries, log_sizes(self._folder))

    def _damage_of(self, entry: Entry) -> str | None:
        if entry.path not in self._checked:
            path, manifest = entry
            found = {name: self._verifier.damage(path, name, manifest) for name in manifest.files}
            damaged = [name for name, cause in found.items() if cause]
            # A resume rebuilds one lost file of frozen tensors, so that is no reason to go back.
            is_usable = shared.can_be_rebuilt(manifest, damaged)
            self._checked[path] = None if is_usable else found[damaged[0]]
        return self._checked[entry.path]

    def fetch(self, view: MirrorView) -> None:
        """Bring the folder to whichever side is further on, with the checkpoints of both."""
        with failing_to(f"write to {self._folder}"):
            self._take_annotations(view)
            local = self.local_side(verify=bool(view.entries))
            # Nothing else is changed until all that is needed is here, and has been found sound.
            while not self._has_all(local, view):
                pass
            is_ahead = sides.is_mirror_ahead(self._folder, local, view)
            if view.damage and not (view.entries or local.entries):
                raise DamagedCheckpointError(
                    f"Neither {self._folder} nor its mirror has a sound checkpoint:\n  "
                    + "\n  ".join(view.damage.values())
                    + f"\nTo start over, delete {view} and the run's folder, or use another name."
                )
            wanted = self._wanted(local, view)
            if is_ahead or local.id == sides.in_mirror(view).id:
                own_files.fetch(view, self._folder)
            if is_ahead:
                self._adopt(local, view)
            for cause in view.damage.values():
                warn(f"{cause} It is left out.")
            self._install(wanted)
            if is_ahead or wanted:
                self._claim.reload()

    def _take_annotations(self, view: MirrorView) -> None:
        """They come first, since pins and scores decide which checkpoints are wanted."""
        claim = self._claim
        sides.require_same_run(self._folder, self.local_side(verify=False), view)
        if view.has_damaged_annotations:
            warn(f"Some pins, notes or scores in the mirror {view} are damaged, and are left out.")
        claim.refresh_annotations()
        if view.annotated.lines - claim.annotations.lines:
            claim.annotations.write(view.annotated.lines)
            claim.rescan()

    def _wanted(self, local: Side, view: MirrorView) -> list[Entry]:
        mirrored = sides.in_mirror(view)
        present = set(map(identity, local.entries))
        if sides.is_mirror_ahead(self._folder, local, view):
            return [entry for entry in mirrored.entries if identity(entry) not in present]
        extra = [entry for entry in mirrored.shared_with(local) if identity(entry) not in present]
        both = sorted([*local.entries, *extra], key=lambda each: catalog.sequence(each.path.name))
        known, rules = (
            self._claim.annotations,
            stored_rules(self._folder),
        )
        scored = [Entry(entry.path, known.scored(entry.manifest)) for entry in both]
        expired = {entry.path for entry in retention.expired(scored, rules, known.pins)}
        return [entry for entry in extra if entry.path not in expired]

    def _has_all(self, local: Side, view: MirrorView) -> bool:
        """False if a checkpoint turns out damaged, which may change what is needed."""
        missing = [each for each in self._wanted(local, view) if identity(each) not in self._staged]
        if missing:
            total = size(shared.bytes_to_fetch(missing, self._sources()))
            count = f"{len(missing)} checkpoint{'s' * (len(missing) > 1)}"
            notice(f"fetching {count} ({total}) from {view}")
        for entry in reversed(missing):  # A live writer may prune the older ones meanwhile.
            target = self._scratch / files.scratch_name()
            linked = shared.take_from(self._sources(), self._is_sound, entry, target)
            try:
                if not view.fetch_checkpoint(entry, target, linked):
                    return False
            except StoreError:  # Or each try would leave a part of it on the disk.
                files.discard(target)
                raise
            self._staged[identity(entry)] = Entry(target, entry.manifest)
        return True

    def _sources(self) -> list[Entry]:
        """The checkpoints on this disk, whose shared files need not be fetched."""
        return [*self._staged.values(), *reversed(self._claim.entries)]

    def _is_sound(self, source: Entry, name: str) -> bool:
        is_staged = source.path.parent == self._scratch  # Then it was verified as it arrived.
        return is_staged or not self._verifier.damage(source.path, name, source.manifest)

    def _adopt(self, local: Side, view: MirrorView) -> None:
        """Take the mirror's logs and texts. A kill does no harm: the mirror then is still ahead."""
        folder, fence, mirrored = self._folder, self._claim.lease.check, sides.in_mirror(view)
        staged = {name: self._scratch / files.scratch_name() for name in view.head.logs}
        cut = [name for name, path in staged.items() if not view.fetch_log(name, path)]
        if cut:
            warn(f"{listed(cut)} in the mirror {view}: damaged, and restored only up to there.")

        common = local.shared_with(mirrored)
        if strays := [entry for entry in local.entries if entry not in common]:
            fence()
            kept = [catalog.set_aside(entry.path, "replaced").name for entry in strays]
            notice(
                f"{folder} and its mirror went different ways, and the mirror is further on (step "
                f"{mirrored.step} against {local.step}). Kept, but no longer used: {listed(kept)}"
            )
        self._set_damaged_aside()
        events = [logs.event_file(folder, number) for number in logs.event_numbers(folder)]
        known = {folder.path / name for name in staged}
        files.remove([path for path in events if path not in known], fence)
        for name, path in staged.items():
            files.make_folder((folder.path / name).parent)
            fence()
            os.replace(path, folder.path / name)
            files.sync((folder.path / name).parent)
        for name in layout.TEXTS:
            if name in view.head.texts:
                files.replace_text(folder.path / name, view.head.texts[name], fence)

        steps = {entry.manifest.step for entry in (*common, *mirrored.entries)}
        if lost := [step for step in view.head.unsent if step not in steps]:
            notice(f"the mirror never received the older checkpoints at steps {listed(lost)}")

    def _set_damaged_aside(self) -> None:
        broken = catalog.scan(self._folder, self._claim.id).broken
        for path, cause in (self._checked | broken).items():
            if cause:
                self._claim.lease.check()
                warn(f"{cause} It is kept as {catalog.set_aside(path).name}.")
        self._checked.clear()

    def _install(self, wanted: list[Entry]) -> None:
        if wanted:
            self._set_damaged_aside()
        for entry in wanted:
            self._claim.lease.check()
            os.rename(
                self._staged.pop(identity(entry)).path, self._folder.checkpoints / entry.path.name
            )
            files.sync(self._folder.checkpoints)


@contextmanager
def fetching(claim: Claim) -> Iterator[Fetcher]:
    scratch = claim.folder.checkpoints / files.scratch_name()
    with failing_to(f"write to {claim.folder}"):
        scratch.mkdir()
    try:
        yield Fetcher(claim, scratch)
    finally:
        files.discard(scratch)
