"""A model under AdamW whose state has a given size, in few tensors or in many."""

import math
import time
from typing import Any

import torch
from torch import nn

from runmgr.ranks.group import local_device

_TENSORS_PER_WEIGHT = 4  # Itself, two moments and a counter.
_BYTES_PER_NUMBER = 12


class Workload:
    def __init__(self, gigabytes: float, tensors: int) -> None:
        self.device = local_device()
        layers = tensors // _TENSORS_PER_WEIGHT
        width = round(math.sqrt(gigabytes * 1e9 / _BYTES_PER_NUMBER / layers) / 16) * 16
        self.size = layers * width * width * _BYTES_PER_NUMBER
        self.model = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(layers))
        self.model.to(self.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self._batch = torch.randn(64 if self.device.type == "cpu" else 8192, width).to(self.device)

    def step(self) -> None:
        x = self._batch
        for layer in self.model:
            x = x + 0.01 * layer(x)
        x.square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def now(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.current_stream().synchronize()
        return time.perf_counter()

    def state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def flat_state(self) -> dict[str, torch.Tensor]:
        moments = self.optimizer.state_dict()["state"]
        return self.model.state_dict() | {
            f"optimizer/{index}/{key}": tensor
            for index, state in moments.items()
            for key, tensor in state.items()
        }
