"""Where a run meets its mirror: as an attempt begins, and for the commands."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from runmgr.config import yaml_io
from runmgr.config.experiment import entry_file
from runmgr.config.hparams import SETTINGS_KEY, Values, diff, without_settings
from runmgr.errors import ConfigError, DamagedCheckpointError, RunBusyError, RunError
from runmgr.messages import failing_to, notice, warn
from runmgr.mirror import address as addresses
from runmgr.mirror import layout, sides, view
from runmgr.mirror.address import Address
from runmgr.mirror.fetching import fetching
from runmgr.mirror.offer import log_sizes, offer_of
from runmgr.mirror.own_files import are_all_in
from runmgr.mirror.sender import Sender
from runmgr.mirror.stores import StoreError
from runmgr.mirror.view import MirrorView, MovedOnError, Remote, head_of_run, viewing
from runmgr.mirror.writer import MirrorWriter
from runmgr.store import catalog, code, own_files, provenance, snapshot
from runmgr.store.annotations import read_annotations
from runmgr.store.claim import Claim, Origin, claimed
from runmgr.store.paths import PathLike, RunFolder, existing_run, named_run
from runmgr.store.pruner import stored_rules
from runmgr.store.record import read_record
from runmgr.store.retention import Rules
from runmgr.store.snapshot import read_snapshot

_CLOCK_SLACK = 2.0  # Seconds by which a file's time may lag behind the clock's.


def _any(name: str) -> bool:
    return True


def _address(folder: RunFolder, given: Values | None) -> Address | None:
    stored = read_snapshot(folder)
    values = stored if given is None else snapshot.with_lasting_settings(stored or {}, given)
    return addresses.of_run(folder, values)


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
    if not (address := _address(claim.folder, given)):
        yield None, given
        return
    writer = MirrorWriter(Remote(address), claim.folder)
    writer.own_files.may_send = _any
    given = _meet(claim, writer, given, origin, allow_changes)
    with closing(Sender(claim, writer)) as sender:
        yield sender, given


def _local_side(folder: RunFolder) -> sides.Side:
    record = read_record(folder)
    return sides.on_disk(folder, record, catalog.scan(folder, record.id).entries, log_sizes(folder))


def pull(claim: Claim, remote: Remote) -> set[str]:
    """Fetch what is new, and leave the mirror and its writer alone. Returns its own files."""

    def once() -> set[str]:
        with failing_to(f"read {remote}"), viewing(remote, head_of_run(remote)) as found:
            fetcher.fetch(found)
            return set(found.own_files())

    with fetching(claim) as fetcher, remote.reading():
        return remote.patiently(once)


def update(
    claim: Claim, rules: Rules | None = None, own: Callable[[str], bool] | None = None
) -> bool:
    """Make the mirror follow a folder that no attempt holds, unless another machine has the run.

    `own` says which of the user's own files may be sent. Returns whether all has been.
    """
    folder = claim.folder
    if not (address := _address(folder, None)):
        return True
    writer = MirrorWriter(remote := Remote(address), folder)
    if own:
        writer.own_files.may_send = own

    def once() -> bool:
        head, version = writer.read_head_or_clear()
        with failing_to(f"read {remote}"), viewing(remote, head) as found:
            local = _local_side(folder)
            has_others = not set(sides.in_mirror(found).attempts()) <= set(local.attempts())
            if sides.is_mirror_ahead(folder, local, found) or (has_others and found.is_live):
                return False
            writer.take(head, version)
            writer.learn(found, local)
            return True

    try:
        if not remote.patiently(once, view.PATIENCE / 4):
            notice(f"the mirror {remote} is left as it is: the run has gone on elsewhere")
            return False
    except StoreError as error:
        warn(f"The upload to {remote} failed: {error}. The same command tries again.")
        return False
    rules = rules or stored_rules(folder)
    with closing(Sender(claim, writer)) as sender:
        if failure := sender.finish(offer_of(claim, rules)):
            warn(failure)
    return not failure


def send_late_files(folder: RunFolder, since: float) -> None:
    """The code after a run's `with` block may have written some, such as the final model."""
    with suppress(RunError):
        if not _address(folder, None):
            return
        stats = own_files.listing(folder, read_record(folder)).values()
        if any(each.st_mtime >= since - _CLOCK_SLACK for each in stats):
            with claimed(folder, is_brief=True) as claim:
                update(claim, own=_any)


def remote_of(folder: RunFolder) -> Remote | None:
    """Its mirror, if that has this very run. Raises if another machine is training it there."""
    if not (address := _address(folder, None)):
        return None

    def is_ours() -> bool:
        with failing_to(f"read {remote}"), viewing(remote, remote.read_head()[0]) as found:
            here = _local_side(folder)
            if found.known.id != here.id or not found.head.texts:
                return False
            if found.is_live and sides.in_mirror(found).attempts()[-1] not in here.attempts():
                raise RunBusyError(f"{folder} is being trained on {found.known.attempts[-1].host}.")
            return True

    with (remote := Remote(address)).reading("To leave the mirror as it is: RUNMGR_MIRROR=off"):
        return remote if remote.patiently(is_ours, view.PATIENCE / 4) else None


def erase(remote: Remote) -> None:
    """The head is emptied first, so that no reader finds a part of the run."""

    def once() -> None:
        empty = layout.encode_head(layout.Head(owner=layout.new_key()))
        if remote.store.swap(empty, remote.read_head()[1]) is None:
            raise MovedOnError("another writer keeps changing it")
        if keys := sorted(remote.store.sizes()):
            remote.store.delete(keys)
        remote.store.delete_head()

    try:
        remote.patiently(once)
    except StoreError as error:
        raise RunError(f"Cannot delete from the mirror {remote}: {error}.") from None


def catch_up(
    folder: RunFolder, given: Values | None, origin: Origin, allow_changes: bool
) -> Values | None:
    """For a launcher, before it looks at the folder. Returns `given` as it now applies."""
    rank, ranks = provenance.launched_ranks()
    if rank or not (address := _address(folder, given)):
        return given
    with failing_to(f"write to {folder}"):
        folder.keep_name()
    remote, local = Remote(address), _local_side(folder)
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
            update(claim, own=_any)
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
