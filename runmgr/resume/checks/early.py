"""Mistakes that would make a later resume differ, found while there is still time to mend them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import dataloader

from runmgr.resume.checks import samples
from runmgr.resume.checks.harmless import is_exempt
from runmgr.resume.checks.looks import Sort
from runmgr.resume.checks.survey import Survey
from runmgr.resume.checks.walk import Leaf

_MOST_WEIGHTS = 6


class Early:
    """The early warnings. It remembers which variable held each tracked object."""

    def __init__(self, untracked: Sequence[str]) -> None:
        self._untracked = untracked
        self._bound: dict[str, str] = {}  # The tracked name, by the variable's key.
        self._judged: set[tuple[str, int]] = set()  # Each suspect is looked into once.

    def note_bindings(self, survey: Survey, named: Mapping[str, Any]) -> None:
        names = {id(value): name for name, value in named.items()}
        self._bound = {key: name for key, name in self._bound.items() if name not in named}
        for key, leaf in survey.leaves.items():
            is_variable = not leaf.path or (leaf.root.name == "self" and len(leaf.path) == 1)
            if leaf.sort is Sort.TRACKED and is_variable and id(leaf.value) in names:
                self._bound[key] = names[id(leaf.value)]

    def warnings(
        self, survey: Survey, tracked: Mapping[str, Any], data: Iterable[Any]
    ) -> list[str]:
        """The new warnings. Called between two steps, with the `data` given to `run.steps`."""
        texts: dict[int, str] = {}
        for key, leaf, find in self._suspects(survey):
            if (key, id(leaf.value)) in self._judged or id(leaf.value) in texts:
                continue
            name = survey.shown(leaf)
            is_needed = survey.needed({leaf.root})
            if is_needed and not is_exempt(self._untracked, leaf.root.name, name):
                self._judged.add((key, id(leaf.value)))
                if text := find(key, leaf, survey, tracked, data):
                    texts[id(leaf.value)] = text.format(name=name, place=leaf.root.place)
        return list(texts.values())

    def _suspects(self, survey: Survey) -> Iterator[tuple[str, Leaf, Any]]:
        for key in self._bound.keys() & survey.leaves.keys():
            if survey.leaves[key].sort is not Sort.TRACKED:
                yield key, survey.leaves[key], self._rebound
        for key, leaf in survey.leaves.items():
            if leaf.sort is Sort.HOLDER and leaf.root.place != "tracked":
                if issubclass(type(leaf.value), Optimizer) and vars(leaf.value).get("state"):
                    yield key, leaf, _untracked_optimizer
                elif issubclass(type(leaf.value), dataloader._BaseDataLoaderIter):
                    yield key, leaf._replace(path=_up_to_iterator(survey, key)), _second_loader

    def _rebound(self, key: str, leaf: Leaf, survey: Survey, tracked: Any, data: Any) -> str | None:
        name = self._bound.pop(key)
        old, new = tracked.get(name), leaf.value
        if isinstance(new, nn.Module) and isinstance(old, nn.Module):
            is_covered = {*map(id, new.parameters())} <= {*map(id, old.parameters())}
        else:  # It may be a wrapper, or the name may now stand for something else altogether.
            is_alike = any(
                isinstance(old, kind) and isinstance(new, kind)
                for kind in (type(old), Optimizer, torch.optim.lr_scheduler.LRScheduler)
            )
            is_covered = not is_alike or id(old) in _reached_from([new])
        if is_covered or old is None:
            return None
        shown = name.replace("{", "{{").replace("}", "}}")
        return (
            f"{{name}} ({{place}}) is no longer the object that run.restore was given as {shown}, "
            "so checkpoints hold the old one. Pass the new one to run.restore under the same name, "
            "change the old one in place, or keep it in a dict that you pass to run.restore."
        )


def _up_to_iterator(survey: Survey, key: str) -> tuple[Any, ...]:
    """The path of the outermost iterator on the way, which is the one that the user knows."""
    parts = key.split("\0")
    leaves = (survey.leaves["\0".join(parts[:end])] for end in range(1, len(parts) + 1))
    return next(leaf.path for leaf in leaves if hasattr(type(leaf.value), "__next__"))


def _reached_from(values: Iterable[Any]) -> set[int]:
    survey = Survey([], {}, extra=values)
    return {id(leaf.value) for leaf in survey.leaves.values()}


def _untracked_optimizer(
    key: str, leaf: Leaf, survey: Survey, tracked: Any, data: Any
) -> str | None:
    # A scheduler refers to its optimizer, but does not store it.
    holders = [v for v in tracked.values() if "Scheduler" not in str(type(v).__mro__)]
    states = {id(leaf.value), id(leaf.value.state)}
    if states & _reached_from(v for v in holders if not isinstance(v, nn.Module)):
        return None
    return (
        "The optimizer {name} ({place}) steps, but is not tracked, so a resume would lose its "
        "state. Pass it to run.restore."
    )


def _second_loader(key: str, leaf: Leaf, survey: Survey, tracked: Any, data: Any) -> str | None:
    if id(leaf.value) in _reached_from(data):
        return None
    return (
        "{name} ({place}) is an iterator over a DataLoader that is kept from one step to the next. "
        "Checkpoints do not hold its position, so a resume would start it from the beginning. Give "
        "all the data to run.steps: run.steps(loader, until=n), or run.steps(zip(a, b)) for two "
        "loaders."
    )


def weights(modules: Mapping[str, nn.Module]) -> dict[tuple[str, str], int]:
    """Digests of a few weights of each module, enough to show a swap or an optimizer step."""
    found = {}
    for name, module in modules.items():
        first = itertools.islice(module.named_parameters(), 512)
        ready = [(key, p) for key, p in first if not nn.parameter.is_lazy(p)]
        for some in (ready, [(key, p) for key, p in ready if p.requires_grad]):
            for key, parameter in some[:: len(some) // _MOST_WEIGHTS + 1]:
                found[name, key] = samples.of_tensor(parameter)
    return found
