"""Marking the things that occur twice in one file, so that each comes back as one."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from runmgr.objects.packing import Pack, Twins, packed_twin
from runmgr.objects.unpacking import Unpacker
from runmgr.tensors import bulk


class Placed(NamedTuple):
    """A pack, and its node. The node is completed when the whole file has been encoded."""

    pack: Pack
    node: dict[str, Any]
    path: str
    is_in_container: bool


class Shared:
    """The node of each mutable thing in a file. One that is met twice gets an id in its nodes."""

    def __init__(self) -> None:
        self.nodes: dict[int, Any] = {}  # By id of the thing: its first node.
        self.kept: dict[int, Any] = {}  # By id. Kept alive, or Python could reuse their ids.
        self.in_containers: set[int] = set()
        self.packs: list[Placed] = []
        self.twins: Twins = defaultdict(dict)  # The tensors in those packs.
        self.tensors: list[tuple[Any, torch.Tensor]] = []  # The other tensors, with their nodes.
        self.has_graph = False  # Whether any tensor is a result that autograd has recorded.
        self.unpacker = Unpacker()  # For stored packs that are encoded again.
        self._numbers: dict[int, int] = {}
        self._marked: set[int] = set()

    def number(self, key: int) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def mark(self, key: int, node: Any) -> None:
        if id(node) in self._marked:
            return
        self._marked.add(id(node))
        if type(node) is list:
            node.insert(0, {"$": "id", "id": self.number(key)})
            return
        if "$" not in node:
            tagged = {"$": "dict", "keys": list(node), "values": list(node.values())}
            node.clear()
            node.update(tagged)
        node["id"] = self.number(key)

    def in_containers_among(self, tensors: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        loose, has_packs = self.in_containers, bool(self.packs)
        return [e for e in tensors if id(e[1]) in loose or (has_packs and self._is_packed(e[1]))]

    def _is_packed(self, tensor: torch.Tensor) -> bool:
        ids = None if (twin := packed_twin(self.twins, tensor)) is None else bulk.ids_of([twin])
        packs = (each.pack for each in self.packs if each.is_in_container)
        return ids is not None and any(pack.has(ids)[0] for pack in packs)

    def in_containers_by_address(self) -> list[bulk.Numbers]:
        packs = (each.pack for each in self.packs if each.is_in_container)
        loose = bulk.numbers(self.in_containers, len(self.in_containers))
        return [loose, *(ids for pack in packs for ids, _ in pack.things())]

    def link_packs(self) -> None:
        """Give an id to each thing in a pack that is also in another, or has a node of its own."""
        if not self.packs:
            return
        nodes = dict(self.nodes)
        for node, tensor in self.tensors:
            if (twin := packed_twin(self.twins, tensor)) is not None:
                nodes.setdefault(id(twin), node)
        found = [ids for each in self.packs for ids, _ in each.pack.things()]
        (ordered := np.concatenate([bulk.numbers(nodes, len(nodes)), *found])).sort()
        twice = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
        for each in self.packs if len(twice) else ():
            linked: list[tuple[int, int]] = []
            for ids, own in each.pack.things():
                is_twice = bulk.search(twice, ids)[0]
                linked += zip(own[is_twice].tolist(), ids[is_twice].tolist(), strict=True)
            linked.sort()
            pairs = np.array([(own, self._id_of(key, nodes.get(key))) for own, key in linked])
            each.node["links"] = [each.pack.counts(column) for column in pairs.T]

    def _id_of(self, key: int, node: Any) -> int:
        if node is None:
            return self.number(key)
        self.mark(key, node)  # A tensor's node may have the id of its twin already.
        return int((node[0] if type(node) is list else node)["id"])
