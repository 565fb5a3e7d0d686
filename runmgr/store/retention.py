"""Which checkpoints are best, and which to keep. Pure functions of a list, oldest first."""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol, TypeVar

from runmgr.config.settings import Interval, Settings
from runmgr.store.catalog import Entry
from runmgr.store.manifest import Manifest


class Scored(Protocol):
    """A checkpoint in any of its forms."""

    @property
    def metrics(self) -> dict[str, float]: ...


T = TypeVar("T", bound=Scored)
_NEWEST_CHECKED = 8


class Rules(NamedTuple):
    """What keeps a run's checkpoints, apart from pins and followers."""

    settings: Settings
    heeds_needs: bool = True  # Whether those stay that a Trainer has asked to keep.
    ends: Collection[int] = ()  # The steps at which the run had finished before it was extended.


def ranked(checkpoints: Sequence[Scored], settings: Settings) -> list[int]:
    """Indices by `best_metric`, the best first. A tie goes to the older. NaN counts as missing."""
    if not settings.best_metric:
        return []
    sign = 1 if settings.best_mode == "min" else -1
    metric = settings.best_metric
    valid = [
        (sign * score, index)
        for index, each in enumerate(checkpoints)
        if (score := each.metrics.get(metric)) is not None and score == score
    ]
    return [index for _, index in sorted(valid)]


def best(checkpoints: Sequence[T], settings: Settings) -> T | None:
    return next((checkpoints[index] for index in ranked(checkpoints, settings)), None)


def survivors(
    manifests: Sequence[Manifest],
    settings: Settings,
    heeds_needs: bool = True,
    ends: Collection[int] = (),
) -> set[int]:
    everything = range(len(manifests))
    # An interim checkpoint stays only while it is the newest, and pushes no other out.
    regular = [index for index in everything if not manifests[index].is_interim]
    last = len(manifests) if settings.keep_last is None else settings.keep_last
    kept = {*everything[-1:], *(regular[-last:] if last > 1 else ())} if last else set()
    kept.update(ranked(manifests, settings)[: settings.keep_best])
    kept.update(_last_finite(manifests) if last else ())
    if settings.keep_every:
        kept.update(_milestones(manifests, settings.keep_every))
    needs = manifests[-1].needs if heeds_needs and manifests else ()
    newest_at = {manifest.step: index for index, manifest in enumerate(manifests)}
    kept.update(newest_at[step] for step in (*needs, *ends) if step in newest_at)
    return kept


def expired(entries: Sequence[Entry], rules: Rules, pins: Collection[str] = ()) -> list[Entry]:
    """A pinned checkpoint still counts as one of the last or the best, where it is one."""
    kept = survivors([entry.manifest for entry in entries], *rules)
    others = (entries[index] for index in sorted(set(range(len(entries))) - kept))
    return [entry for entry in others if entry.manifest.name not in pins]


def replacements(entries: Sequence[Entry], rules: Rules, doomed: Sequence[Entry]) -> list[Entry]:
    """The few kept checkpoints that make the doomed ones dispensable.

    They are the newest, the best, the last finite one, and the milestones of the same periods.
    """
    manifests, settings = [entry.manifest for entry in entries], rules.settings
    newest = min(settings.keep_last or 1, _NEWEST_CHECKED)
    found = {*range(len(entries))[-newest:], *_last_finite(manifests)}
    found.update(ranked(manifests, settings)[: settings.keep_best])
    if every := settings.keep_every:
        periods = _periods(manifests, every)
        found.update(map(periods.index, set(_periods([each.manifest for each in doomed], every))))
    return [entries[index] for index in found]


def _last_finite(manifests: Sequence[Manifest]) -> list[int]:
    finite = (i for i in reversed(range(len(manifests))) if not manifests[i].not_finite)
    return list(itertools.islice(finite, 1))


def _periods(manifests: Sequence[Manifest], every: Interval) -> list[float]:
    if every.steps:
        return [manifest.step // every.steps for manifest in manifests]
    return [manifest.created.timestamp() // every.seconds for manifest in manifests]


def _milestones(manifests: Sequence[Manifest], every: Interval) -> list[int]:
    """The first checkpoint at or after each multiple, which no later one can displace."""
    periods = _periods(manifests, every)
    first = dict(zip(reversed(periods), reversed(range(len(periods))), strict=True))
    return [index for period, index in first.items() if period]
