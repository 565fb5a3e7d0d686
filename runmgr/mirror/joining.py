"""Where a run meets its mirror, as it is launched and as an attempt begins."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from runmgr.config import yaml_io
from runmgr.config.experiment import entry_file
from runmgr.config.hparams import SETTINGS_KEY, Values, diff, without_settings
from runmgr.errors import ConfigError, DamagedCheckpointError, RunError
from runmgr.messages import failing_to, notice
from runmgr.mirror import address as addresses
from runmgr.mirror import sides, view
from runmgr.mirror.fetching import fetching
from runmgr.mirror.own_files import are_all_in
from runmgr.mirror.sender import Sender
from runmgr.mirror.stores import StoreError
from runmgr.mirror.upkeep import address_of, any_file, local_side, pull, update
from runmgr.mirror.view import MirrorView, Remote, viewing
from runmgr.mirror.writer import MirrorWriter
from runmgr.store import code, provenance, snapshot
from runmgr.store.annotations import read_annotations
from runmgr.store.claim import Claim, Origin, claimed
from runmgr.store.paths import PathLike, RunFolder, existing_run, named_run
from runmgr.store.record import read_record
from runmgr.store.snapshot import read_snapshot


def _require_same_project(found: MirrorView, folder: RunFolder, origin: Origin) -> None:
    """Two projects may each have a train.py. On another machine, the same one has the same text."""
    known = found.known
    if origin.is_resume or not (origin.entry and known.entry_digest) or known.entry == origin.entry:
        return
    if read_record(folder).id != known.id and known.entry_digest != code.digest_of_entry(
        origin.entry
    ):
        raise ConfigError(
            f"The mirror has a run called {folder.name}, but it is that of other code: "
            f"{entry_file(known.entry or '')}. Give this project a mirror of its own, or this run "
            f"another name.\nIf it is this run, fetch it first:  runmgr pull {found}"
        )


def _values_for(
    found: MirrorView, folder: RunFolder, given: Values | None, origin: Origin, allow_changes: bool
) -> Values | None:
    """The hyperparameters to go on with. Wrong ones are refused before the mirror is taken over."""
    if given is None and read_record(folder).id != found.known.id:
        given = read_snapshot(folder)  # `submit` wrote these, not knowing of the mirrored run.
    launched, current = found.known.launched, read_snapshot(found)
    is_as_launched = (
        launched
        and origin.launched
        and not diff(yaml_io.parse(launched, "run.json")[0] or {}, origin.launched)
    )
    if given and is_as_launched and current and diff(given, current):
        changes = "; ".join(map(str, diff(given, current)))
        notice(f"{folder} keeps what `resume` changed: {changes}")
        given = without_settings(current) | {k: v for k, v in given.items() if k == SETTINGS_KEY}
    try:
        snapshot.settle(found, found.known, given, allow_changes)
    except ConfigError as error:
        raise ConfigError(f"{error}\nThe run is in the mirror; `runmgr pull` fetches it.") from None
    return given


def _meet(
    claim: Claim, writer: MirrorWriter, given: Values | None, origin: Origin, allow_changes: bool
) -> Values | None:
    """Take the mirror, and make the folder follow it if it is further on."""
    folder, remote = claim.folder, writer.remote

    def once() -> None:
        nonlocal given
        head, version = writer.read_head_or_clear() if claim.entries else writer.read_head()
        with failing_to(f"read {remote}"), viewing(remote, head) as found:
            _require_same_project(found, folder, origin)
            if sides.is_mirror_ahead(folder, fetcher.local_side(verify=False), found):
                given = _values_for(found, folder, given, origin, allow_changes)
            else:
                snapshot.settle(folder, claim.record, given, allow_changes)
            writer.seize(head, version)
            fetcher.fetch(found)
            writer.learn(found, fetcher.local_side(verify=bool(found.entries)))

    with fetching(claim) as fetcher:
        try:
            # A job that fails is not requeued again, so one that has been waits out an outage.
            remote.patiently(once, view.PATIENCE * (30 if provenance.is_restart() else 1))
        except StoreError as error:
            raise RunError(
                f"Cannot start from the mirror {remote}: {error}.\nTry again once it works, or "
                "train without the mirror: RUNMGR_MIRROR=off"
            ) from None
    return given


@contextmanager
def mirroring(
    claim: Claim, given: Values | None, origin: Origin, allow_changes: bool
) -> Iterator[tuple[Sender | None, Values | None]]:
    """Begin an attempt. Yields what sends to the mirror, if any, and `given` as it now applies."""
    if not (address := address_of(claim.folder, given)):
        yield None, given
        return
    writer = MirrorWriter(Remote(address), claim.folder)
    writer.own_files.may_send = any_file
    given = _meet(claim, writer, given, origin, allow_changes)
    with closing(Sender(claim, writer)) as sender:
        yield sender, given


def catch_up(
    folder: RunFolder, given: Values | None, origin: Origin, allow_changes: bool
) -> Values | None:
    """For a launcher, before it looks at the folder. Returns `given` as it now applies."""
    rank, ranks = provenance.launched_ranks()
    if rank or not (address := address_of(folder, given)):
        return given
    with failing_to(f"write to {folder}"):
        folder.keep_name()
    remote, local = Remote(address), local_side(folder)
    is_finished = any(each.ending == "finished" for each in local.record.attempts[-1:])
    is_ahead = is_same = False
    # A failing mirror is reported later: by the attempt, or by `update` if the run has finished.
    with suppress(StoreError, DamagedCheckpointError):
        head = remote.read_head()[0]
        with failing_to(f"read {remote}"), viewing(remote, head) as found:
            _require_same_project(found, folder, origin)
            is_same = head.texts.get(folder.record.name) == _text_of(folder) and not head.unsent
            is_same &= found.annotated.lines == read_annotations(folder).lines
            is_same &= are_all_in(found, folder, local.record)
            # Ranks that are launched one by one must all find the folder as it is now.
            is_ahead = ranks == 1 and sides.is_mirror_ahead(folder, local, found)
    if is_ahead:
        with claimed(folder) as claim:
            if origin.script:  # Only its attempt will know the hyperparameters.
                pull(claim, remote)
            else:
                given = _meet(claim, MirrorWriter(remote, folder), given, origin, allow_changes)
    elif is_finished and not is_same:
        with claimed(folder) as claim:
            update(claim, own=any_file)
    return given


def _text_of(folder: RunFolder) -> str | None:
    return folder.record.read_text() if folder.record.exists() else None


def fetch_missing(run: PathLike, root: PathLike | None) -> None:
    """For `resume NAME`: fetch a run that is not on the disk, if RUNMGR_MIRROR has it."""
    if existing_run(run, root) or provenance.launched_ranks()[1] > 1:
        return
    try:
        folder = named_run(os.fspath(run), root)
    except ConfigError:  # A path.
        return
    if address := addresses.of_run(folder, None):
        with (remote := Remote(address)).reading():
            head = remote.patiently(remote.read_head)[0]
        if head.texts:
            with claimed(folder) as claim:
                pull(claim, remote)
