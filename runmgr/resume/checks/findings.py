"""What the checks have found in this attempt: told to the user, recorded, and acted on."""

from runmgr.errors import CheckpointError
from runmgr.ranks.group import Ranks
from runmgr.ranks.lead import Role
from runmgr.store.record import Verdict


class Findings:
    """The ways in which this attempt's resume is not exact."""

    def __init__(self, ranks: Ranks, role: Role, step: int, is_fatal: bool) -> None:
        self.pending: list[str] = []  # This rank's findings that wait for `share`.
        self.failure: CheckpointError | None = None
        self._ranks = ranks
        self._role = role
        self._opening = f"{role.folder} resumed at step {step}, but "
        self._is_fatal = is_fatal
        self._found: list[str] = []

    def report(self, text: str) -> None:
        """Add a finding: whole sentences, or in lower case the rest of "resumed at step 9, but"."""
        joint = "not exactly. " if text[0].isupper() else ""
        self.pending.append(f"{self._opening}{joint}{text}")
        if self._ranks.size == 1:
            self.share()

    def share(self) -> None:
        """Gather every rank's findings, then warn or raise. All ranks call this."""
        own, self.pending = self.pending, []
        new: dict[str, str] = {}
        for rank, texts in enumerate(self._ranks.each(lambda: own)):
            for text in texts:
                # Ranks find the same fault with different numbers, so show only the first rank's.
                kind = text.partition("\n")[0] if rank else text
                if not any(known.startswith(kind) for known in (*self._found, *new)):
                    new[f"{text}\n(on rank {rank})" if rank else text] = kind
        if new:
            self._found += new
            self._role.record(verdict=Verdict.INEXACT, findings=list(self._found))
        if new and self._is_fatal:
            ending = "Nothing was saved, as runmgr.on_inexact is stop. To go on, set it to warn."
            self.failure = CheckpointError("\n".join([*new, ending]))
        if self.failure:
            raise self.failure
        for text in new:
            self._role.warn_once(text)

    def conclude(self, verdict: Verdict) -> None:
        """Record the verdict, unless there is a finding. A later finding overrides it."""
        if not self._found:
            self._role.record(verdict=verdict)
