"""What the checks have found in this attempt: told to the user, recorded, and acted on."""

import os

from runmgr.checkpoint import Checkpoint
from runmgr.errors import CheckpointError
from runmgr.ranks.group import Ranks
from runmgr.ranks.lead import Role
from runmgr.store.record import Verdict

_GO_ON = "RUNMGR_ON_INEXACT"  # For one attempt, however the run is started.
_WORST_FIRST = Verdict.CHANGED, Verdict.UNCHECKED, Verdict.EXACT


class Findings:
    """The ways in which this attempt's resume is not exact."""

    def __init__(
        self, ranks: Ranks, role: Role, checkpoint: Checkpoint | None, is_fatal: bool
    ) -> None:
        self.pending: list[tuple[str, bool]] = []  # This rank's findings that wait for `share`.
        self.failure: CheckpointError | None = None
        self._ranks = ranks
        self._role = role
        self._opening = (
            f"{role.folder} resumed at step {checkpoint.step if checkpoint else 0}, but "
        )
        self._checkpoint = checkpoint
        self._is_fatal = is_fatal and os.environ.get(_GO_ON) != "warn"
        self._found: list[str] = []
        self._said: set[str] = set()
        self._verdict: Verdict | None = None  # Once it is concluded.
        self._best = Verdict.EXACT  # That this rank can give.

    def report(self, text: str, goes_on: bool = False) -> None:
        """Add a finding: whole sentences, or in lower case the rest of "resumed at step 9, but".

        `goes_on`: it is only a doubt, or shows only in steps that have been trained already.
        """
        joint = "not exactly. " if text[0].isupper() else ""
        self.pending.append((f"{self._opening}{joint}{text}", goes_on))
        if self._ranks.size == 1:
            self.share()

    def share(self) -> None:
        """Gather every rank's findings, then warn or raise. All ranks call this."""
        own, self.pending = self.pending, []
        new: dict[str, str] = {}
        is_fatal = False
        for rank, texts in enumerate(self._ranks.each(lambda: own)):
            for text, goes_on in texts:
                is_fatal |= self._is_fatal and not goes_on
                # Ranks find the same fault with different numbers, so show only the first rank's.
                kind = text.partition("\n")[0] if rank else text
                if not any(known.startswith(kind) for known in (*self._found, *new)):
                    new[f"{text}\n(on rank {rank})" if rank else text] = kind
        if new:
            self._found += new
            self._role.record(verdict=Verdict.INEXACT, findings=list(self._found))
        if new and is_fatal:
            ending = (
                f"Nothing was saved. To go on regardless:  {_GO_ON}=warn {self._role.command()}"
            )
            self.failure = CheckpointError("\n".join([*new, ending]))
        elif new and self._checkpoint:
            self._role.keep(self._checkpoint._manifest)
        if self.failure:
            raise self.failure
        for text in new:
            self._role.warn_once(text)

    @property
    def is_changed(self) -> bool:
        return self._best is Verdict.CHANGED

    def lower(self, verdict: Verdict, why: str = "") -> None:
        """The verdict can be no better than this. Each reason is said once."""
        if why and why not in self._said:
            self._said.add(why)
            self._role.note(why)
        self._best = min(verdict, self._best, key=_WORST_FIRST.index)
        if self._verdict:
            self._record(self._verdict)

    def conclude(self, own: Verdict) -> None:
        """All ranks call this. A finding, even a later one, overrides the verdict."""
        own = min(own, self._best, key=_WORST_FIRST.index)
        self._record(Verdict(min(self._ranks.each(lambda: own.value), key=_WORST_FIRST.index)))

    def _record(self, verdict: Verdict) -> None:
        self._verdict = min(verdict, self._best, key=_WORST_FIRST.index)
        if not self._found:
            self._role.record(verdict=self._verdict)
