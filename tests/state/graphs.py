"""Random object graphs, random changes to them, and a description that does not use runmgr."""

import collections
import dataclasses
import hashlib
import random
import types

import numpy as np
import torch

NAMES = ["feature_cache", "memo", "duration_ema", "start_time", "elapsed", "losses", "total", "bar"]
NAMES += ["_private", "history", "logger", "seen", "tmp", "best", "buffer", "args", "config", "n"]
SIZES = 0, 1, 2, 3, 3, 5


class Plain:
    pass


class Slotted:
    __slots__ = tuple(NAMES)


@dataclasses.dataclass(eq=False)
class Record:
    memo: object = None


HOLDERS = Plain, Slotted, Record, types.SimpleNamespace, torch.nn.Module
MAPPINGS = dict, collections.OrderedDict, lambda: collections.defaultdict(list)


def constant(draw):
    return draw.choice([None, True, draw.random(), 1.7e9 + draw.random(), draw.randrange(9), "a"])


def counter(held):
    def count():
        nonlocal held
        return (held := held + 1)

    return count


def leaf(draw):
    size = draw.choice([1, 7, 7, 300_000])
    return draw.choice(
        [
            lambda: np.zeros(size, draw.choice(["f4", "i8"])),
            lambda: torch.zeros(size),
            lambda: list(range(draw.choice([3, 5000]))),
            lambda: dict.fromkeys(range(draw.choice([3, 1001])), 0),
            lambda: [[index] for index in range(draw.choice([3, 1200]))],
            lambda: random.Random(size),
            lambda: np.random.default_rng(size),
            lambda: {1, 2},
            lambda: bytearray(3),
            lambda: counter(size),
        ]
    )()


def value(draw, known, depth=3):
    """`known` has values that the new one may share, and gains those that it is made of."""
    kind = draw.randrange(9 if depth else 4)
    if kind == 0 or (kind == 1 and not known):
        return constant(draw)
    if kind == 1:
        return draw.choice(known)
    if kind == 4:
        return tuple(value(draw, known, depth - 1) for _ in range(draw.choice(SIZES)))
    kinds = {5: [list, collections.deque], 6: MAPPINGS, 7: HOLDERS, 8: HOLDERS}.get(kind)
    known.append(made := draw.choice(kinds)() if kinds else leaf(draw))
    for _ in range(draw.choice(SIZES) if kinds else 0):
        put(made, draw.choice(NAMES), value(draw, known, depth - 1))
    return made


def put(holder, name, item):
    if isinstance(holder, list | collections.deque):
        holder.append(item)
    elif isinstance(holder, dict):
        holder[name] = item
    else:
        object.__setattr__(holder, name, item)


def entries(holder):
    if isinstance(holder, list | tuple | collections.deque):
        return list(enumerate(holder))
    if isinstance(holder, dict):
        return list(holder.items())
    names = NAMES if isinstance(holder, HOLDERS) else ()
    return [(name, getattr(holder, name)) for name in names if hasattr(holder, name)]


def somewhere(draw, found):
    while (inner := entries(found)) and draw.random() < 0.7:
        found = draw.choice(inner)[1]
    return found


def change(draw, roots):
    """Where it leads depends on all earlier changes, so one that a resume has lost spreads."""
    target, known = somewhere(draw, draw.choice(roots)), [somewhere(draw, each) for each in roots]
    keys = [key for key, _ in entries(target)]
    if isinstance(target, np.ndarray | torch.Tensor | bytearray):
        target[draw.randrange(len(target))] += 1
    elif isinstance(target, random.Random | np.random.Generator):
        target.random()
    elif isinstance(target, set):
        target ^= {draw.randrange(99) for _ in range(4)}
    elif isinstance(target, types.FunctionType):
        target()
    elif not isinstance(target, (list, dict, collections.deque, *HOLDERS)):
        return
    elif keys and draw.random() < 0.3:
        remove = object.__delattr__ if isinstance(target, HOLDERS) else type(target).__delitem__
        if not isinstance(target, Record):
            remove(target, draw.choice(keys))
    elif keys and not isinstance(target, HOLDERS) and draw.random() < 0.5:
        target[draw.choice(keys)] = value(draw, known, 1)
    else:
        put(target, draw.choice(NAMES), value(draw, known, 2))


def describe(roots):
    """A hash of every value, and of which objects are one."""
    hasher, numbers, pending = hashlib.sha256(), {}, collections.deque(roots)
    while pending:
        found = pending.popleft()
        if found is None or isinstance(found, int | float | str):
            text = repr(found)
        elif id(found) in numbers:
            text = numbers[id(found)]
        else:
            if not isinstance(found, tuple):
                numbers[id(found)] = len(numbers)
            text = type(found).__name__, [key for key, _ in entries(found)], content(found)
            pending += [item for _, item in entries(found)]
        hasher.update(repr(text).encode())
    return hasher.hexdigest()


def content(found):
    if isinstance(found, np.ndarray | torch.Tensor | bytearray):
        return hashlib.sha256(np.asarray(found).tobytes()).hexdigest()
    if isinstance(found, random.Random | np.random.Generator):
        return found.random()
    if isinstance(found, types.FunctionType):
        return found()
    return list(found) if isinstance(found, set) else None
