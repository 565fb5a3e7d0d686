"""Whether the run has the code and the data that it had, as its first loop begins."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from runmgr.data import datasets
from runmgr.messages import listed
from runmgr.objects.search import Exempt, Search
from runmgr.ranks.group import Ranks
from runmgr.ranks.lead import Role
from runmgr.resume.findings import Findings
from runmgr.resume.replay import Replay
from runmgr.resume.start import Start
from runmgr.store.inputs import Inputs
from runmgr.store.paths import shown
from runmgr.store.record import Verdict
from runmgr.tracked.unnamed import DATA, MODELS, Unnamed


class Identity:
    def __init__(
        self,
        ranks: Ranks,
        role: Role,
        start: Start,
        replay: Replay,
        unnamed: Unnamed,
        findings: Findings,
        cleanup: ExitStack,
    ) -> None:
        self.inputs = Inputs(role.folder.path, start.records.get("inputs", {}), cleanup)
        self.datasets: dict[str, Any] = start.records.get("datasets", {})
        self.is_data_fixed = True  # False where a framework builds its loaders from loaded state.
        self._ranks = ranks
        self._role = role
        self._start = start
        self._replay = replay
        self._unnamed = unnamed
        self._findings = findings
        if start.edited and start.checkpoint:
            findings.lower(Verdict.CHANGED)

    def check(self) -> None:
        start, role, then = self._start, self._role, self.datasets
        self.datasets = self._describe()
        files = self.inputs.begin(datasets.open_files(self._unnamed.tracker.set_up.baseline))
        if not start.checkpoint:
            return
        is_comparable = start.has_same_ranks and not start.changes
        other = datasets.differences(then, self.datasets) if is_comparable else []
        if start.was_finished:
            everyones = [text for each in self._ranks.each(lambda: other) for text in each]
            self._ranks.first(lambda: role.refuse_stale_result(start.edited, everyones[:1]))
        files = [shown(Path(each)) for each in files]
        for what, names in ("the code", start.edited), ("what training reads", files):
            if names:
                why = f"{what} has changed since step {start.checkpoint.step}: {listed(names)}"
                self._findings.lower(Verdict.CHANGED, why)
                role.keep(start.checkpoint._manifest)
        if other:
            self._findings.report(f"its data has changed: {'; '.join(other[:3])}.")

    def _describe(self) -> dict[str, Any]:
        """Not those that may depend on state which a resume has loaded by now."""
        unnamed, limits = self._unnamed, self._replay.limits
        baseline, named = unnamed.tracker.set_up.baseline, unnamed.tracker.objects.values()
        loaded = [each.value for each in named if not each.is_found]
        has_more_than_models = limits.was_count_read or any(
            not e.is_found and e.kind not in MODELS for e in named
        )

        def is_fixed(name: str, root: str, dataset: Any) -> bool:
            is_late = root in unnamed.after_restore.assigned or root == DATA
            if unnamed.untracked(name) or (is_late and has_more_than_models):
                return False
            holder = unnamed.tracker.objects.get(root)
            if holder and (holder.has_members or unnamed.written):  # It may have been loaded.
                return False
            if not loaded:
                return True
            (search := Search(baseline, Exempt(), sees_data=False)).reach([dataset])
            return not any(map(search.has_seen, loaded))

        found = datasets.in_baseline(baseline) if self.is_data_fixed else {}
        fixed = {name: each for name, (root, each) in found.items() if is_fixed(name, root, each)}
        was_read, limits.was_count_read = limits.was_count_read, False
        try:
            return datasets.describe(fixed, lambda: limits.was_count_read)
        finally:
            limits.was_count_read = was_read
