"""Tracked dicts, lists, sets, deques, arrays and dataclasses."""

from typing import Any

from runmgr.state import containers
from runmgr.state.kinds.base import CONTAINER, Others, Stored, Tracked


class TrackedContainer(Tracked):
    """A container's content, which is loaded in place."""

    kind = CONTAINER
    is_data = True

    @staticmethod
    def accepts(value: Any) -> bool:
        return containers.is_container(value)

    def state(self) -> Any:
        return self.value

    def load(self, stored: Stored, others: Others) -> None:
        updater = containers.Updater(others.weight_addresses())
        if updater.update(self.value, stored.state) is not self.value:
            raise ValueError(
                f"a {type(self.value).__name__} cannot take the stored "
                f"{type(stored.state).__name__}"
            )
