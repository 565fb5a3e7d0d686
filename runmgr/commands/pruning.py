"""What `prune` does to each run, and its account of that."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from runmgr.checkpoint import Checkpoint
from runmgr.commands import summaries
from runmgr.commands.fields import Condition, filtered
from runmgr.commands.selection import distinct_runs
from runmgr.commands.summaries import best_of
from runmgr.errors import ConfigError, DamagedCheckpointError, RunBusyError, RunError
from runmgr.messages import failing_to, listed, suggestion
from runmgr.mirror import upkeep
from runmgr.store import catalog, lease, pruner, pruning, retention
from runmgr.store.annotations import Annotations
from runmgr.store.catalog import Entry
from runmgr.store.claim import Claim, claimed
from runmgr.store.paths import PathLike, RunFolder
from runmgr.store.record import read_record, status
from runmgr.store.retention import Rules
from runmgr.store.verifier import Verifier

ONLY = "best", "metrics"


class Pruned(NamedTuple):
    """What was removed from one run, or would be."""

    removed: list[Path]
    files: list[os.stat_result]  # For `pruning.freed`, as runs may share hard links.
    spared: dict[str, list[int]]  # The steps that stay although the rules drop them, by reason.
    user_files: list[Path]  # The folders to which the user's own files have moved.


def chosen_runs(
    runs: Sequence[PathLike], where: Sequence[str] | str, root: PathLike | None
) -> list[RunFolder]:
    folders = {str(each): each for each in distinct_runs(runs, root)}
    if not (conditions := Condition.parse_all(where)):
        return list(folders.values())
    names = [each.name for each in conditions]
    reports = summaries.on_disk(folders, summaries.Needs(names, size="size" in names))
    return [folders[run["name"]] for run in filtered(reports, conditions)]


def _rules(
    folder: RunFolder, entries: list[Entry], keep_last: int | None, keep_best: int | None
) -> Rules:
    settings, _, ends = rules = pruner.stored_rules(folder)
    if keep_last is None and keep_best is None:
        return rules
    for name, value, least in (("keep_last", keep_last, 1), ("keep_best", keep_best, 0)):
        if value is not None and (type(value) is not int or value < least):
            raise ConfigError(f"{name} must be a whole number, {least} or more; found {value!r}.")
    known = dict.fromkeys(name for entry in entries for name in entry.manifest.metrics)
    if keep_best and entries and not retention.ranked([e.manifest for e in entries], settings):
        metric = settings.best_metric
        cause = (
            f"none of its checkpoints has a value for {metric}.{suggestion(metric, known)}"
            if metric
            else "it has no runmgr.best_metric. Set that in its hparams.yaml."
        )
        raise ConfigError(
            f"Cannot tell the best checkpoints of {folder}: {cause} "
            f"They have the metrics: {listed(known)}. Nothing was pruned."
        )
    settings = settings._replace(
        keep_last=keep_last or settings.keep_last,
        keep_best=settings.keep_best if keep_best is None else keep_best,
    )
    # A Trainer that resumes may load the checkpoints that it has asked to keep.
    return Rules(settings, heeds_needs=status(folder, read_record(folder)) != "finished", ends=ends)


def _spared(
    entries: list[Entry], rules: Rules, annotations: Annotations, held: list[Entry]
) -> dict[str, list[int]]:
    if annotations.problems:
        raise RunError(f"{annotations.problems[0]} It may hold a pin, so nothing was pruned.")
    expired = retention.expired(entries, rules)
    names = {entry.manifest.name for entry in expired}
    unneeded = retention.expired(entries, rules._replace(heeds_needs=False))
    groups = {
        "pinned": [entry for entry in expired if entry.manifest.name in annotations.pins],
        "not yet read by a follower": held,
        "kept for the Trainer": [entry for entry in unneeded if entry.manifest.name not in names],
    }
    return {why: [each.manifest.step for each in group] for why, group in groups.items() if group}


def _verify(kept: list[Entry]) -> None:
    verifier = Verifier()
    try:
        for entry in kept:
            Checkpoint(*entry)._verify(verifier)
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(
            f"{error} It is one of those to be kept, so nothing was pruned."
        ) from None


def prune_run(
    folder: RunFolder, keep_last: int | None, keep_best: int | None, only: str | None, dry_run: bool
) -> Pruned:
    if only and (keep_last, keep_best) != (None, None):
        raise ConfigError("Choose either --only, or --keep-last and --keep-best.")
    if only:
        return _strip(folder, only, dry_run)
    with failing_to(f"prune {folder}"):
        if dry_run:
            found = catalog.scan(folder)
            rules = _rules(folder, found.entries, keep_last, keep_best)
            return _previewed(
                found.entries, rules, found.annotations, pruner.preview(folder, rules)
            )
        try:
            with claimed(folder, is_brief=True) as claim:
                done = _remove(claim, rules := _rules(folder, claim.entries, keep_last, keep_best))
                upkeep.update(claim, rules)
                return done
        except RunBusyError:
            if not (holder := lease.live_holder(folder.lease)):
                raise
            raise RunBusyError(
                f"{folder} is in use by {holder}, so it was not pruned. While a run trains, it "
                "prunes itself by its settings. To prune it by hand, first `runmgr stop` it."
            ) from None


def _previewed(
    entries: list[Entry], rules: Rules, annotations: Annotations, decision: pruner.Decision
) -> Pruned:
    stats = [each for entry in decision.doomed for each in pruning.stats_of(entry)]
    spared = _spared(entries, rules, annotations, decision.held)
    return Pruned([entry.path for entry in decision.doomed], stats, spared, [])


def _remove(claim: Claim, rules: Rules) -> Pruned:
    decision = pruner.plan(claim, rules)
    done = Pruned([], [], _spared(claim.entries, rules, claim.annotations, decision.held), [])
    stats = {entry.path: pruning.stats_of(entry) for entry in decision.doomed}
    if stats:
        _verify([entry for entry in claim.entries if entry.path not in stats])
    # On a full disk it takes several rounds, since each checkpoint needs an empty folder first.
    while moved := pruner.take_out(claim, rules, decision):
        for path, place in moved.items():
            done.removed.append(path)
            done.files.extend(stats[path])
            if kept := pruning.delete(place):
                done.user_files.append(kept)
        decision = pruner.plan(claim, rules)
        decision = decision._replace(doomed=[e for e in decision.doomed if e.path in stats])
    return done


def _strip(folder: RunFolder, only: str, dry_run: bool) -> Pruned:
    """Keep only the best checkpoint of a finished run, or none. Pinned ones stay."""
    if only not in ONLY:
        raise ConfigError(f"--only takes best or metrics; found {only}.")
    if (state := status(folder, read_record(folder))) != "finished":
        raise RunError(f"{folder} is {state}, and needs its last checkpoint to finish.")
    with failing_to(f"prune {folder}"), claimed(folder, is_brief=True) as claim:
        remote = upkeep.remote_of(folder)
        own = upkeep.pull(claim, remote) if remote and not dry_run else set()
        stored = _rules(folder, claim.entries, None, int(only == "best"))
        rules = Rules(stored.settings._replace(keep_last=0, keep_every=None), heeds_needs=False)
        decision = pruner.plan(claim, rules)
        if dry_run or not decision.doomed:
            return _previewed(claim.entries, rules, claim.annotations, decision)
        # First, so that no attempt can take an older checkpoint for the run's last.
        claim.record.is_stripped = True
        claim.record.best = best_of(claim.entries, stored.settings) or claim.record.best
        claim.write()
        done = _remove(claim, rules)
        if remote:  # It would count as further on than the folder.
            upkeep.erase(remote)
            upkeep.update(claim, own=own.__contains__)
        return done
