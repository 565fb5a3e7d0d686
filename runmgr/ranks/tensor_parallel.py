"""Noticing tensor-parallel ranks that draw different random numbers.

Each rank gets a seed of its own, which is right where each has its own batch. Ranks that share a
batch must draw the same dropout masks, and only the user's code knows which ranks those are.
"""

from collections.abc import Iterable

import torch
from torch import nn

from runmgr.tensors import sharded

_MESH_NAMES = "tp", "tensor_parallel"

WARNING = (
    "The model is tensor-parallel and its step draws random numbers, but every rank has a seed of "
    "its own. Ranks that share a batch then use different dropout masks, and their copies of the "
    "unsharded weights drift apart. At the top of each step, give them the same seed:\n"
    "  torch.manual_seed(hash((seed, data_parallel_rank, run.step)))"
)


def device_of(modules: Iterable[nn.Module]) -> torch.device | None:
    """Where the tensor-parallel parts of these modules compute. None if they have none."""
    if not sharded.may_exist():
        return None
    for part in (part for module in modules for part in module.modules()):
        for parameter in filter(sharded.is_sharded, part.parameters(recurse=False)):
            if _is_tensor_parallel(part, parameter.device_mesh):  # type: ignore[attr-defined]
                return parameter.device
    return None


def _is_tensor_parallel(part: nn.Module, mesh: "torch.distributed.DeviceMesh") -> bool:
    if names := mesh.mesh_dim_names:
        return any(name in _MESH_NAMES and mesh.size(i) > 1 for i, name in enumerate(names))
    # A mesh without names may as well be FSDP2's. But only `parallelize_module` adds this hook.
    homes = (getattr(hook, "__module__", None) or "" for hook in part._forward_pre_hooks.values())
    return mesh.size() > 1 and any(home.startswith("torch.distributed.tensor.") for home in homes)


class Draws:
    """The state of one device's generator, from just after this rank was given its seed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seed, self._state = torch.initial_seed(), self._read()

    def _read(self) -> torch.Tensor:
        if self._device.type == "cpu":
            return torch.get_rng_state()
        return torch.get_device_module(self._device.type).get_rng_state(self._device)

    def were_made_from_that_seed(self) -> bool:
        return torch.initial_seed() == self._seed and not torch.equal(self._read(), self._state)
