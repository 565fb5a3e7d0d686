"""What every kind of tracked object can do."""

from collections.abc import Callable, Set
from typing import Any, ClassVar, NamedTuple

from runmgr.objects.graph import Graph, Scope
from runmgr.tensors.bulk import Numbers
from runmgr.tracked import retune
from runmgr.tracked.lookup import Lookup

MODULE = "module"
OPTIMIZER = "optimizer"
SCHEDULER = "scheduler"
STATEFUL = "stateful"
GENERATOR = "generator"
TENSOR = "tensor"
CONTAINER = "container"


class Stored(NamedTuple):
    """An object's share of a checkpoint."""

    kind: str
    state: Any
    extras: dict[str, Any]
    first: Any
    replaced_in: int | None


class Member(NamedTuple):
    """An item of a container that is tracked under a name of its own."""

    name: str
    path: str
    keys: tuple[Any, ...]  # That lead to it.
    value: Any


class Tracked:
    """One named object: how it gives up its state, and takes it back."""

    kind: ClassVar[str]
    turn: ClassVar[int] = 0  # Lower turns are loaded first.
    has_own_file: ClassVar[bool] = False
    has_members: ClassVar[bool] = False
    is_data: ClassVar[bool] = False  # Whether the order or content of data may depend on it.
    is_random: ClassVar[bool] = False  # No two ranks may be given the same state.
    keeps_loaded_tensors: ClassVar[bool] = True  # So it needs copies, on the right device.
    shows_changes: ClassVar[bool] = True  # Whether comparing with the checkpoint reveals them.

    def __init__(self, name: str, value: Any, per_rank: bool = False) -> None:
        self.name = name
        self.value = value
        self.per_rank = per_rank or self.is_random
        self.first: Any = None  # Its settings as it was constructed.
        self.replaced_in: int | None = None  # Loops begun when it took the place of another.
        self.members: list[Member] = []  # Its items that have names of their own.
        self.is_rebuilt = False  # Whether a checkpoint has made or found it, after the replay.
        self.is_twofold = False  # Whether unnamed state holds it too, as a copy would not do.
        self.is_found = False  # Whether runmgr has named it, and not the user.

    @staticmethod
    def accepts(value: Any) -> bool:
        raise NotImplementedError

    def refusal(self) -> str | None:
        """Why this object cannot be tracked although it is of this kind."""
        return None

    def state(self) -> Any:
        return self.value.state_dict()

    def extras(self) -> dict[str, Any]:
        """What belongs to it but not to its state dict."""
        return {}

    def begin(self, state: Any) -> None:
        """Remember how it was built."""
        self.first = retune.leaves(state)

    def watch(self, before_step: Callable[[Any], None]) -> None:
        """It is tracked from now on."""

    def close(self) -> None:
        """It is no longer tracked."""

    def note(self, begins_loop: bool) -> None:
        """Code that a resume runs again has ended, at an outermost loop or an epoch's steps."""

    def parameters(self, lookup: Lookup) -> dict[str, Any]:
        """What an optimizer could be given, under keys that hold in the next attempt."""
        return {}

    def inner_parameters(self, lookup: Lookup) -> dict[str, Any]:
        """More of those, which take long to find."""
        return {}

    def weights(self, lookup: Lookup) -> dict[str, Any]:
        """The tensors that other objects refer to, instead of storing them again."""
        return {}

    def scope(self, lookup: Lookup) -> Scope:
        return Scope(lookup.names, {}, lookup.owner_of, lookup.search, lookup.held_outside)

    def stored_whole(self) -> list[Any]:
        """The objects in which nothing can change that its state does not hold."""
        return [self.value]

    def loaded_into(self) -> list[Any]:
        """Those, and whatever else a load fills, so that the baseline must not note it again."""
        return self.stored_whole()

    def is_looked_after(self) -> bool:
        """Whether unnamed state holds all that its own state leaves out."""
        return self.kind in (MODULE, OPTIMIZER, SCHEDULER)

    def stored_contents(self, lookup: Lookup) -> list[Any]:
        """Further objects whose items and data its state holds, but not their attributes."""
        return []

    def stored_attributes(self) -> dict[int, set[str]]:
        """By the id of further objects: those of their attributes that its state holds."""
        return {}

    def learned(self, graph: Graph, lookup: Lookup) -> dict[str, Any]:
        """Further extras, from what was met while its state was encoded."""
        return {}

    def before_save(self) -> None:
        """It may become twofold here."""

    def notices_sharing(self, new: Numbers, changed: Set[int]) -> bool:
        """Whether it has become twofold, as unnamed state holds the objects with these ids."""
        return False

    def stored(self, lookup: Lookup) -> Stored:
        return Stored(self.kind, self.state(), self.extras(), self.first, self.replaced_in)

    def can_copy_late(self) -> bool:
        return False

    @staticmethod
    def extras_for_rank(own: dict[str, Any], shared: Callable[[], Any], same_ranks: bool) -> Any:
        """This rank's extras, given those that it stored and a way to get rank 0's."""
        return own

    def waits_for_code(self, stored: Stored) -> bool:
        """Whether code that has yet to run again made it what the checkpoint holds."""
        return False

    def catch_up(self, stored: Stored, lookup: Lookup) -> list[str]:
        """Do what code that does not run again did to it. Returns what then ignores changes."""
        return []

    def check_fit(self, stored: Stored, source: str, lookup: Lookup) -> None:
        """Raise, with nothing changed, unless it can take this state: a Misfit if it may yet."""

    def load(self, stored: Stored, lookup: Lookup) -> None:
        raise NotImplementedError

    def has_own_code(self) -> bool:
        """Whether a plain load must follow its own. See `own_code.py`."""
        return False

    def plain_state(self, stored: Stored) -> Any:
        """What it really held, for that load. None if that is stored elsewhere, or not known."""
        return None

    def load_lightly(self, stored: Stored, lookup: Lookup) -> bool:
        """Load again what may have changed since `load`, if that is little. Returns if it was."""
        return False

    def drop_if_changed(self) -> bool:
        """Whether it has changed tensors that it shares with the checkpoint's reader."""
        return False

    def let_go(self) -> None:
        """The checkpoint will not be loaded again."""
