"""What commands do with the mirror of a run that no attempt holds."""

from collections.abc import Callable
from contextlib import closing, suppress

from runmgr.config.hparams import Values
from runmgr.errors import RunBusyError, RunError
from runmgr.messages import failing_to, notice, warn
from runmgr.mirror import address as addresses
from runmgr.mirror import layout, sides, view
from runmgr.mirror.address import Address
from runmgr.mirror.fetching import fetching
from runmgr.mirror.offer import log_sizes, offer_of
from runmgr.mirror.sender import Sender
from runmgr.mirror.stores import StoreError
from runmgr.mirror.view import MovedOnError, Remote, head_of_run, viewing
from runmgr.mirror.writer import MirrorWriter
from runmgr.store import catalog, own_files, snapshot
from runmgr.store.claim import Claim, claimed
from runmgr.store.paths import RunFolder
from runmgr.store.pruner import stored_rules
from runmgr.store.record import read_record
from runmgr.store.retention import Rules
from runmgr.store.snapshot import read_snapshot

_CLOCK_SLACK = 2.0  # Seconds by which a file's time may lag behind the clock's.


def any_file(name: str) -> bool:
    return True


def address_of(folder: RunFolder, given: Values | None) -> Address | None:
    stored = read_snapshot(folder)
    values = stored if given is None else snapshot.with_lasting_settings(stored or {}, given)
    return addresses.of_run(folder, values)


def local_side(folder: RunFolder) -> sides.Side:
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
    if not (address := address_of(folder, None)):
        return True
    writer = MirrorWriter(remote := Remote(address), folder)
    if own:
        writer.own_files.may_send = own

    def once() -> bool:
        head, version = writer.read_head_or_clear()
        with failing_to(f"read {remote}"), viewing(remote, head) as found:
            local = local_side(folder)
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
        if not address_of(folder, None):
            return
        stats = own_files.listing(folder, read_record(folder)).values()
        if any(each.st_mtime >= since - _CLOCK_SLACK for each in stats):
            with claimed(folder, is_brief=True) as claim:
                update(claim, own=any_file)


def remote_of(folder: RunFolder) -> Remote | None:
    """Its mirror, if that has this very run. Raises if another machine is training it there."""
    if not (address := address_of(folder, None)):
        return None

    def is_ours() -> bool:
        with failing_to(f"read {remote}"), viewing(remote, remote.read_head()[0]) as found:
            here = local_side(folder)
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
