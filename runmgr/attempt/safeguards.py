"""Warnings that are given at a save, before pruning deletes a checkpoint that the user may want."""

import difflib
from collections.abc import Iterable

from runmgr.config.settings import Settings
from runmgr.errors import NotFiniteError
from runmgr.messages import listed, suggestion
from runmgr.ranks.lead import Role
from runmgr.store import health, holds, logs, retention
from runmgr.store.manifest import Manifest, Occasion


class Safeguards:
    """Rank 0's checks at each commit: the weights are finite, and `best_metric` is logged."""

    def __init__(self, role: Role) -> None:
        self._role = role
        self._logged: set[str] | None = None
        self._has_warned = False

    def check_weights(self, settings: Settings) -> None:
        if not (found := health.divergence(self._role.folder, self._role.claim.entries)):
            return
        text = health.describe(self._role.folder, found)
        if settings.on_nan == "stop":
            raise NotFiniteError(text)
        self._role.warn_once(text)

    def before_pruning(self, new: Manifest, settings: Settings, logged: Iterable[str]) -> None:
        """Warn if a checkpoint is about to be pruned while none has `best_metric`.

        The metric may simply not have been logged yet. So this warns only on a sign of a mistake: a
        metric with a similar name, or a pruned checkpoint that the code saved with other metrics.
        """
        manifests = [*(entry.manifest for entry in self._role.claim.entries), new]
        if not self._is_unscored(manifests, settings):
            return
        kept = retention.survivors(manifests, settings)
        doomed = [each for index, each in enumerate(manifests) if index not in kept]
        if not doomed or settings.best_metric in (names := self._names(logged)):
            return
        is_typo = difflib.get_close_matches(settings.best_metric or "", names, 1, 0.85)
        if is_typo or any(each.occasion == Occasion.CODE and each.metrics for each in doomed):
            self._warn(
                settings, names, f", and the checkpoint of step {doomed[0].step} is now pruned"
            )

    def at_the_end(self, settings: Settings, logged: Iterable[str]) -> None:
        manifests = [entry.manifest for entry in self._role.claim.entries]
        if manifests and self._is_unscored(manifests, settings):
            self._warn(settings, self._names(logged), "")

    def _is_unscored(self, manifests: list[Manifest], settings: Settings) -> bool:
        if self._has_warned or not settings.best_metric or not settings.keep_best:
            return False
        if any(settings.best_metric in each.metrics for each in manifests):
            return False
        # The metric may come from another process. That adds its score before it lets go.
        claim = self._role.claim
        if any(each.is_live for each in holds.read_holds(claim.folder)):
            return False
        claim.refresh_annotations()
        return not any(settings.best_metric in each for each in claim.annotations.scores.values())

    def _names(self, logged: Iterable[str]) -> list[str]:
        if self._logged is None:
            self._logged = {name for row in logs.read_rows(self._role.folder) for name in row}
        return sorted((self._logged | set(logged)) - {"step"})

    def _warn(self, settings: Settings, names: list[str], loss: str) -> None:
        self._has_warned, metric = True, settings.best_metric
        if metric in names:
            cause, advice = "was not logged at the step of any checkpoint", " Pass it to run.save."
        else:
            cause = "has not been logged"
            advice = f"{suggestion(metric, names)} The metrics so far: {listed(names)}."
        self._role.warn_once(
            f"runmgr.best_metric is {metric}, which {cause}. So no checkpoint is kept as the "
            f"best{loss}.{advice}"
        )
