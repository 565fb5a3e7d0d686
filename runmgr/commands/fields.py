"""The names that `--where`, `--columns`, `--sort` and `--mean-over` take, and their values."""

import operator
import os
import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from runmgr.config import overrides, yaml_io
from runmgr.config.hparams import ABSENT, SETTINGS_KEY, Values, flatten, same
from runmgr.errors import ConfigError
from runmgr.messages import listed, suggestion, warn

Report = dict[str, Any]

# What every run has: the column's name, and its key in a report.
FACTS = {"run": "name", "resumes": "verdict"} | {
    name: name
    for name in (
        "status",
        "step",
        "epoch",
        "size",
        "checkpoints",
        "updated",
        "notes",
        "path",
        "code",
    )
}
_MOMENTS = ("best", "latest")
_CONDITION = re.compile(r"\s*(.+?)\s*(==|!=|<=|>=|=|<|>)(.*)", re.DOTALL)
_ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Field(NamedTuple):
    """One value for each run, or ABSENT where a run has none."""

    name: str
    kind: Literal["hparam", "metric", "fact"]
    values: list[Any]
    moments: frozenset[str] = frozenset()  # Whether a metric's values are the best or the latest.

    @property
    def title(self) -> str:
        return f"best {self.name}" if "best" in self.moments else self.name


def names_in(texts: Iterable[str] | str) -> list[str]:
    """`["a,b", "c"]` gives `["a", "b", "c"]`."""
    texts = [texts] if isinstance(texts, str) else texts
    names = (name.strip() for text in texts for name in text.split(","))
    return list(dict.fromkeys(filter(None, names)))


def _metric_and_moment(name: str) -> tuple[str, str | None]:
    metric, _, moment = name.rpartition("@")
    return (metric, moment) if metric and moment in _MOMENTS else (name, None)


def metrics_among(names: Sequence[str], values: Values) -> list[str]:
    """The names that can only mean a metric, for a run with these hyperparameters."""
    others = {"seed", *FACTS, *flatten(values)} if names else set()
    return [_metric_and_moment(name)[0] for name in names if name not in others and "*" not in name]


def spelled(value: Any) -> str:
    """A value as it would be typed in an override."""
    return str(value) if type(value) in (int, float, str) else yaml_io.dump_inline(value)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def rank(value: Any) -> tuple[int, Any]:
    """A sort key for values of any type: numbers, then the rest, then NaN and ABSENT."""
    if value is ABSENT or value != value:
        return 2, 0
    return (0, value) if is_number(value) else (1, spelled(value))


class Fields:
    """Looks names up in the summaries of several runs."""

    def __init__(self, runs: list[Report]) -> None:
        self.runs = runs
        self.hparams = [flatten(run.get("hparams", {})) for run in runs]
        if any("seed" in values for values in self.hparams):  # The others have the default.
            for run, values in zip(runs, self.hparams, strict=True):
                if "hparams" in run:
                    values.setdefault("seed", 0)
        self.keys = dict.fromkeys(key for values in self.hparams for key in values)
        self.metrics = dict.fromkeys(name for run in runs for name in run.get("metrics", ()))

    def find(self, name: str) -> Field:
        """A hyperparameter comes before a metric of the same name, and that before a fact."""
        if name in self.keys:
            return self.hparam(name)
        if name in self.metrics or _metric_and_moment(name)[0] in self.metrics:
            return self.metric(name)
        if name in FACTS:
            return self.fact(name)
        if name == "seed":
            return Field(name, "hparam", [0] * len(self.runs))
        raise ConfigError(
            f"No run has a hyperparameter or a metric called {name}."
            f"{self.hint(name, [*self.keys, *self.metrics, *FACTS])}\n"
            f"  Hyperparameters: {listed(self.own_keys(), 12)}\n"
            f"  Metrics: {listed(self.metrics, 12)}\n"
            f"  Also: {listed(FACTS, 12)}"
        )

    def hint(self, name: str, known: Sequence[str]) -> str:
        nested = [each for each in known if each.endswith((f".{name}", f"/{name}"))]
        return f" Did you mean {nested[0]}?" if nested else suggestion(name, known)

    def matching(self, names: Sequence[str]) -> list[Field]:
        """Like `find`, but a name may be a pattern, such as `val_*`."""
        known = [*self.own_keys(), *self.metrics]
        found = []
        for name in names:
            matches = [] if name in known else [each for each in known if fnmatchcase(each, name)]
            found += matches or [name]
        return [self.find(name) for name in dict.fromkeys(found)]

    def own_keys(self) -> list[str]:
        return [key for key in self.keys if key.partition(".")[0] != SETTINGS_KEY]

    def hparam(self, key: str) -> Field:
        return Field(key, "hparam", [values.get(key, ABSENT) for values in self.hparams])

    def fact(self, name: str) -> Field:
        values = [run.get(FACTS[name]) for run in self.runs]
        if name == "notes":
            values = ["; ".join(note["text"] for note in notes or ()) or None for notes in values]
        return Field(name, "fact", [ABSENT if value is None else value for value in values])

    def metric(self, name: str) -> Field:
        """Its best value in runs that have it as their `best_metric`, and else its latest."""
        metric, asked = (name, None) if name in self.metrics else _metric_and_moment(name)
        values, moments = [], set()
        for run in self.runs:
            best = run.get("best") or {}
            moment = asked or ("best" if best.get("metric") == metric else "latest")
            values.append(
                (best if moment == "best" else run).get("metrics", {}).get(metric, ABSENT)
            )
            if values[-1] is not ABSENT and not asked:
                moments.add(moment)
        if asked == "best" and all(value is ABSENT for value in values):
            warn(
                f"{name} is empty. It needs the setting runmgr.best_metric, and {metric} must be "
                "logged at the step of the best checkpoint."
            )
        return Field(name, "metric", values, frozenset(moments))

    def main_metrics(self) -> list[str]:
        """Those by which the runs choose their best checkpoint, or else the first logged."""
        judged = dict.fromkeys(run["best"]["metric"] for run in self.runs if run.get("best"))
        return list(judged or self.metrics)[:2]

    def code(self) -> list[str]:
        """Each run's entry, without its folder, which differs from machine to machine."""
        return [os.path.basename(run.get("entry") or "") for run in self.runs]

    def has_other_code(self) -> bool:
        """Whether two runs of one script or experiment were trained by different versions of it."""
        pairs = {
            (entry, run["code"])
            for entry, run in zip(self.code(), self.runs, strict=True)
            if run.get("code")
        }
        return len(pairs) > len(dict(pairs))

    def differing(self) -> list[Field]:
        """Runs that lack a key do not count, or different experiments would differ in every key."""
        found = []
        for field in map(self.hparam, self.own_keys()):
            present = [value for value in field.values if value is not ABSENT]
            if any(not same(value, present[0]) for value in present):
                found.append(field)
        return found


class Condition(NamedTuple):
    """One `--where`."""

    text: str
    name: str
    sign: str
    choices: list[tuple[str, Any]]  # Each as it was typed, and its value.

    @classmethod
    def parse_all(cls, texts: Sequence[str] | str) -> list["Condition"]:
        return [cls.parse(text) for text in ([texts] if isinstance(texts, str) else texts)]

    @classmethod
    def parse(cls, text: str) -> "Condition":
        match = _CONDITION.fullmatch(text)
        if not match or match[3].startswith(("=", "<", ">")):
            raise ConfigError(
                f"--where takes a condition such as lr=1e-3, seed=0,1 or 'val_loss<0.5'; found "
                f"{text!r}. Put quotes around one that has < or >, or the shell removes that part."
            )
        name, sign, rest = match.groups()
        choices = [(each, overrides.value_of(each, text)) for each in overrides.split(rest)]
        if sign in _ORDERS and not (len(choices) == 1 and is_number(choices[0][1])):
            raise ConfigError(f"--where {text}: {sign} must be followed by one number.")
        return cls(text, name, sign, choices)

    def holds_for(self, value: Any) -> bool:
        if self.sign in _ORDERS:
            return is_number(value) and _ORDERS[self.sign](value, self.choices[0][1])
        # A script may have kept "10" or "1e-3" as text.
        is_equal = any(value == typed or same(value, meant) for typed, meant in self.choices)
        return is_equal != (self.sign == "!=")


def filtered(runs: list[Report], conditions: Sequence[Condition]) -> list[Report]:
    """The runs that meet every condition. If there is none, a warning says why."""
    if not (runs and conditions):
        return runs
    fields, kept = Fields(runs), list(range(len(runs)))
    values = [fields.find(condition.name).values for condition in conditions]
    for count, (condition, found) in enumerate(zip(conditions, values, strict=True), 1):
        present = sorted((found[index] for index in kept if found[index] is not ABSENT), key=rank)
        if not (kept := [index for index in kept if condition.holds_for(found[index])]):
            warn(
                f"No run has {' and '.join(each.text for each in conditions[:count])}. The values "
                f"of {condition.name} are: {listed(dict.fromkeys(map(spelled, present)))}."
            )
            break
    return [runs[index] for index in kept]
