"""`--mean-over`: which runs belong together, and the mean and deviation of their values."""

import itertools
import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from runmgr.commands.fields import Field, Fields, Report, rank, spelled
from runmgr.config.hparams import ABSENT
from runmgr.errors import ConfigError
from runmgr.messages import listed, warn
from runmgr.store import code
from runmgr.store.paths import RunFolder


class RunGroup(NamedTuple):
    """Runs that differ only in what is averaged over, as indices into the list of all runs."""

    name: str  # Such as `digits_lr=0.003_seed*`.
    members: list[int]
    finished: list[int]


class Mean(NamedTuple):
    mean: float | None
    std: float | None  # The sample's, with n - 1.
    count: int  # type: ignore[assignment]


def mean_of(values: Sequence[Any]) -> Mean:
    """A NaN is not left out: the mean of the other runs would hide that one has diverged."""
    numbers = [float(value) for value in values if value is not ABSENT]
    if not (count := len(numbers)):
        return Mean(None, None, 0)
    # Counted from the first, so that equal values have exactly their own mean and no deviation.
    first = numbers[0] if math.isfinite(numbers[0]) else 0.0
    mean = first + sum((number - first) / count for number in numbers)
    spread = math.hypot(*(number - mean for number in numbers))
    return Mean(mean, spread / math.sqrt(count - 1) if count > 1 else None, count)


def grouped(fields: Fields, over: Sequence[str]) -> list[RunGroup]:
    """In the order of the hyperparameters in which the groups differ."""
    runs, entries, keys = fields.runs, fields.code(), _keys(fields, over)
    others = [fields.hparam(key) for key in fields.own_keys() if key not in keys]
    varied = [fields.hparam(key) for key in keys]

    def identity(index: int) -> Hashable:
        unreadable = "" if "hparams" in runs[index] else runs[index]["name"]
        return *(_comparable(field.values[index]) for field in others), entries[index], unreadable

    def choice(index: int) -> Hashable:
        return tuple(_comparable(field.values[index]) for field in varied)

    def stem(index: int) -> Hashable:
        name = runs[index]["name"]
        for field in varied:  # Take out the last place at which the name spells the value.
            if (value := field.values[index]) is not ABSENT:
                name = re.sub(rf"(.*)(?<!\d){re.escape(spelled(value))}(?!\d)", r"\1", name)
        return name

    groups, same_values = [], _split(range(len(runs)), identity)
    alike = [part for same in same_values for part in _by_code(runs, same)]
    for same in alike:
        parts, choices = [same], _split(same, choice)
        # A seed that occurs twice means two sweeps, such as before and after a change to the code.
        if len(choices) < len(same):
            parts = _split(same, stem)
            if len(parts) == len(same) and len(choices) > 1:
                twins = listed(runs[index]["name"] for index in max(choices, key=len))
                warn(
                    f"These runs have the same hyperparameters, including {listed(keys)}: {twins}. "
                    "So it is not clear which runs belong to one mean. Choose them with a pattern."
                )
        for members in parts:
            finished = [index for index in members if runs[index]["status"] == "finished"]
            groups.append(RunGroup(_pattern([runs[i]["name"] for i in members]), members, finished))
    if len(same_values) == len(runs) > 1:
        rest = [field.name for field in fields.differing() if field.name not in keys]
        advice = f" They also differ in {listed(rest)}. To ignore a key, add it to --mean-over."
        cause = f"No two runs differ only in {listed(keys)}, so each mean is of one run."
        warn(cause + advice if rest else cause)
    differing = labelling(fields, groups)
    return sorted(groups, key=lambda g: [rank(each.values[g.members[0]]) for each in differing])


def _by_code(runs: Sequence[Report], members: list[int]) -> list[list[int]]:
    """A run that has stored no code goes with the first of the others."""
    parts: list[list[int]] = []
    for same in _split(members, lambda index: runs[index].get("code")):
        fitting = (part for part in parts if _have_same_code(runs[part[0]], runs[same[0]]))
        if (part := next(fitting, None)) is None:
            parts.append(same)
        else:
            part[:] = [*part, *same] if runs[part[0]].get("code") else [*same, *part]
    if len(parts) > 1:
        names = listed(runs[part[0]]["name"] for part in parts)
        warn(f"These runs were trained by different code, and are not averaged together: {names}.")
    return [sorted(part) for part in parts]


def _have_same_code(a: Report, b: Report) -> bool:
    if not (a.get("code") and b.get("code")):
        return True
    ours, theirs = (code.StoredCode(RunFolder(each["path"])) for each in (a, b))
    one, other = ours.versions.get(a["code"]), theirs.versions.get(b["code"])
    return bool(one and other and not any(code.differing(ours, one, theirs, other)))


def labelling(fields: Fields, groups: Sequence[RunGroup]) -> list[Field]:
    """The hyperparameters that are constant within each group, and differ between them."""

    def distinct(field: Field, members: Sequence[int]) -> int:
        return len({_comparable(field.values[index]) for index in members})

    return [
        field
        for field in fields.differing()
        if all(distinct(field, group.members) == 1 for group in groups)
    ]


def _keys(fields: Fields, over: Sequence[str]) -> list[str]:
    """A name may stand for a whole mapping: `data` for `data.fold` and `data.path`."""
    known, keys = fields.own_keys(), []
    for name in over:
        if not (found := [key for key in known if f"{key}.".startswith(f"{name}.")]):
            differing = [field.name for field in fields.differing()]
            raise ConfigError(
                f"--mean-over takes a hyperparameter, and no run has one called {name}."
                f"{fields.hint(name, known)} The runs differ in: {listed(differing, 12)}."
            )
        keys += found
    return keys


def _comparable(value: Any) -> Hashable:
    """Equal for 1 and 1.0, and for two NaNs, but not for 1 and true, or 1 and "1"."""
    if type(value) in (int, float) and value == value:
        return value
    if isinstance(value, dict):
        return frozenset((key, _comparable(item)) for key, item in value.items())
    return tuple(map(_comparable, value)) if isinstance(value, list) else repr(value)


def _split(indices: Sequence[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    parts: dict[Hashable, list[int]] = {}
    for index in indices:
        parts.setdefault(key(index), []).append(index)
    return list(parts.values())


def _pattern(names: list[str]) -> str:
    """What the names share at both ends, with * for the rest."""
    if len(names) == 1:
        return names[0]
    start = _shared_start(names)
    return f"{start}*{_shared_start([name[len(start) :][::-1] for name in names])[::-1]}"


def _shared_start(texts: list[str]) -> str:
    """Without digits at its end, so that seed10 and seed11 give `seed` and not `seed1`."""
    shared = itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in shared).rstrip("0123456789")
