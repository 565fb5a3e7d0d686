"""Which checkpoints are best, and which to keep: pure functions over them, oldest first."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from runmgr.config.settings import Interval, Settings
from runmgr.store.manifest import Manifest


class Scored(Protocol):
    """A checkpoint in any of its forms."""

    @property
    def metrics(self) -> dict[str, float]: ...


T = TypeVar("T", bound=Scored)


def ranked(checkpoints: Sequence[Scored], settings: Settings) -> list[int]:
    """Indices, best first by `best_metric`. NaN or missing is left out; of equals, older wins."""
    if not settings.best_metric:
        return []
    sign = 1 if settings.best_mode == "min" else -1
    scores = enumerate(each.metrics.get(settings.best_metric) for each in checkpoints)
    valid = [
        (sign * score, index) for index, score in scores if score is not None and score == score
    ]
    return [index for _, index in sorted(valid)]


def best(checkpoints: Sequence[T], settings: Settings) -> T | None:
    return next((checkpoints[index] for index in ranked(checkpoints, settings)), None)


def survivors(manifests: Sequence[Manifest], settings: Settings) -> set[int]:
    everything = range(len(manifests))
    if settings.keep_last is None:
        return set(everything)
    kept = set(everything[-settings.keep_last :])
    kept.update(ranked(manifests, settings)[: settings.keep_best])
    kept.update([index for index in everything if not manifests[index].not_finite][-1:])
    if settings.keep_every:
        kept.update(_milestones(manifests, settings.keep_every))
    newest_at = {manifest.step: index for index, manifest in enumerate(manifests)}
    needs = manifests[-1].needs if manifests else ()
    return kept | {newest_at[step] for step in needs if step in newest_at}


def _milestones(manifests: Sequence[Manifest], every: Interval) -> list[int]:
    """The first checkpoint at or after each multiple, which no later one can displace."""
    first: dict[float, int] = {}
    for index, manifest in enumerate(manifests):
        if every.steps:
            first.setdefault(manifest.step // every.steps, index)
        else:
            first.setdefault(manifest.created.timestamp() // every.seconds, index)
    return [index for period, index in first.items() if period]
