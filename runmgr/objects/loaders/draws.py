"""The random numbers that data draws in the training process, between those that the steps draw.

A resume reads a pass again without its steps. So for each call into the data, we note the state of
the generators that the call drew from, if something else had moved them since the call before.
"""

import ctypes
import itertools
import random
import struct
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from runmgr.objects import rng

T = TypeVar("T")
States = dict[str, Any]  # By the generator's name. Plain values, which `==` compares quickly.

GLOBAL = "torch", "python", "numpy"
_MOST_NOTED = 4096  # Calls. Beyond that, the first few and the latest are kept.
_FIRST_FEW = 16
_WORDS = struct.Struct("<625I")  # A Mersenne Twister's key and position.
_seen: list[Any] = [None, None]  # NumPy's global generator: its raw bytes, and its state.


def _without_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _without_arrays(item) for key, item in state.items()}
    return (state.dtype.str, state.tobytes()) if isinstance(state, np.ndarray) else state


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_arrays(item) for key, item in state.items()}
    return np.frombuffer(state[1], state[0]).copy() if type(state) is tuple else state


def frozen(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        version, words, spare = generator.getstate()
        return version, _WORDS.pack(*words), spare
    return _without_arrays(rng.generator_state(generator))


def thaw(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8, count=len(state)))
    elif isinstance(generator, random.Random):
        generator.setstate((state[0], _WORDS.unpack(state[1]), state[2]))
    else:
        rng.set_generator_state(generator, _with_arrays(state))


def _frozen_numpy(generator: Any) -> Any:
    """Reading its state takes fifty times as long as seeing that it has not changed."""
    bits = generator._bit_generator
    if type(bits) is not np.random.MT19937:
        return frozen(generator)
    raw = ctypes.string_at(bits.ctypes.state_address, _WORDS.size)
    if raw != _seen[0] or _seen[1]["has_gauss"]:  # A spare normal number is kept apart.
        _seen[:] = raw, frozen(generator)
    return _seen[1]


def _with_globals(own: Mapping[str, Any]) -> dict[str, Any]:
    names = *GLOBAL, *map(str, range(len(torch.cuda.default_generators)))
    generators = *rng.global_generators(), *torch.cuda.default_generators
    return dict(zip(names, generators, strict=True)) | dict(own)


def snapshot(own: Mapping[str, Any]) -> States:
    """Of the global generators, and of these."""
    return {
        name: _frozen_numpy(generator) if name == "numpy" else frozen(generator)
        for name, generator in _with_globals(own).items()
    }


def put(states: States, own: Mapping[str, Any]) -> None:
    for name, generator in _with_globals(own).items() if states else ():
        if name in states:
            thaw(generator, states[name])
            _seen[0] = None


def has_state(value: Any) -> bool:
    """Whether it is a generator, and not one of the system's or a global one."""
    is_generator = issubclass(type(value), rng.GENERATOR_TYPES)
    return is_generator and not (isinstance(value, random.SystemRandom) or rng.is_global(value))


class Draws:
    """The calls of one pass, by number. Those that an earlier attempt has made are repeated."""

    def __init__(self, own: Mapping[str, Any], record: Mapping[str, Any] | None = None) -> None:
        record = record or {"log": {}, "calls": 0, "is_whole": True}
        self.own = own
        self.is_whole: bool = record["is_whole"]
        self.has_drawn = any(record["log"])  # Whether the data is random.
        self.before: States = {}  # All states before the latest new call.
        self._log: dict[int, States] = dict(record["log"])
        self._calls: int = record["calls"]
        self._left: States = {}  # Each generator, as the last call that drew from it left it.

    def to_record(self) -> dict[str, Any]:
        return {"log": dict(self._log), "calls": self._calls, "is_whole": self.is_whole}

    def call(self, number: int, function: Callable[[], T]) -> T:
        if number < self._calls:
            put(self._log.get(number, {}), self.own)
            self._left = {}
            return function()
        self.before = before = snapshot(self.own)
        try:
            return function()
        finally:
            self._calls = number + 1
            if (after := snapshot(self.own)) != before:
                self._note(number, {k: v for k, v in before.items() if after[k] != v}, after)

    def _note(self, number: int, drawn: States, after: States) -> None:
        # As it is opened, every DataLoader draws a seed from torch.
        self.has_drawn |= number > 0 or bool(drawn.keys() & {"python", "numpy"})
        if moved := {name: each for name, each in drawn.items() if self._left.get(name) != each}:
            self._log[number] = moved
        self._left |= {name: after[name] for name in drawn}
        if len(self._log) > _MOST_NOTED:
            del self._log[next(itertools.islice(self._log, _FIRST_FEW, None))]
            self.is_whole = False
