"""Which checkpoints to keep: pure functions over their manifests, oldest first."""

from collections.abc import Sequence

from runmgr.config.settings import Interval, Settings
from runmgr.store.manifest import Manifest


def ranked(manifests: Sequence[Manifest], metric: str, mode: str) -> list[int]:
    """Indices, best first. NaN or missing is never best; of equals, the older one is."""
    sign = 1 if mode == "min" else -1
    scores = ((manifest.metrics.get(metric), index) for index, manifest in enumerate(manifests))
    valid = [
        (sign * score, index) for score, index in scores if score is not None and score == score
    ]
    return [index for _, index in sorted(valid)]


def survivors(manifests: Sequence[Manifest], settings: Settings) -> set[int]:
    everything = range(len(manifests))
    if settings.keep_last is None:
        return set(everything)
    kept = set(everything[-settings.keep_last :])
    if settings.best_metric:
        kept.update(
            ranked(manifests, settings.best_metric, settings.best_mode)[: settings.keep_best]
        )
    if settings.keep_every:
        kept.update(_milestones(manifests, settings.keep_every))
    return kept


def _milestones(manifests: Sequence[Manifest], every: Interval) -> list[int]:
    """The first checkpoint at or after each multiple, which no later one can displace."""
    first: dict[float, int] = {}
    for index, manifest in enumerate(manifests):
        if every.steps:
            first.setdefault(manifest.step // every.steps, index)
        else:
            first.setdefault(manifest.created.timestamp() // every.seconds, index)
    return [index for period, index in first.items() if period]
