"""Matching stored weights to a module whose keys are named differently."""

import copy
import re
import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from runmgr.tensors import sharded
from runmgr.tracked import published
from runmgr.tracked.modules import View

# The attributes in which DDP, AveragedModel and peft keep the module that they wrap. A user's own
# layer may have such a name too.
_WRAPPED = re.compile(r"(?<![^.])(module|base_layer|original_module)\.")


class Matched(NamedTuple):
    """Stored weights, renamed to the module's keys wherever a match was found."""

    weights: dict[str, Any]
    dropped: list[str]  # Stored, and known to be of no use to this module.
    excused: list[str]  # Keys of the module that this kind of file never holds.


def _bare(key: str) -> str:
    return _WRAPPED.sub("", key)


def match(view: View, live: Mapping[str, Any], weights: Mapping[str, Any]) -> Matched:
    """Rename the weights to fit the module. A key that already fits is never renamed."""
    found = Matched({key: value for key, value in weights.items() if key in live}, [], [])
    rest = {key: value for key, value in weights.items() if key not in live}
    if rest and len(adapted := published.adapted_in(view)) == 1:
        _take_adapter(*adapted.popitem(), live, rest, found)
    free = [key for key in live if key not in found.weights]
    counts = Counter(map(_bare, free))
    homes = {_bare(key): key for key in free if counts[_bare(key)] == 1}

    def settle() -> None:
        for key in [key for key in rest if _bare(key) in homes]:
            if home := homes.pop(_bare(key), None):
                found.weights[home] = rest.pop(key)

    settle()
    if len(models := published.transformers_in(view)) == 1:
        prefix, model = models.popitem()
        found.excused.extend(prefix + key for key in model._keys_to_ignore_on_save or ())
        _convert(_bare(prefix), model, published.within(homes, _bare(prefix)), rest)
        settle()
        found.dropped.extend(key for key in rest if _is_obsolete(model, key))
    if "n_averaged" in rest and any(key.startswith("module.") for key in weights):
        found.dropped.append("n_averaged")
    found.weights.update({key: value for key, value in rest.items() if key not in found.dropped})
    return found


def _take_adapter(
    prefix: str, model: Any, live: Mapping[str, Any], rest: dict[str, Any], found: Matched
) -> None:
    """peft's files hold the adapter alone, and leave its name out of the keys."""
    with suppress(ValueError):  # Its keys are then reported as unexpected.
        adapters = published.adapter_keys(model, published.within(live, prefix))
        keys = adapters.get("default") or next(iter(adapters.values()), {})
        if taken := [key for key in keys if key in rest]:
            found.weights.update({prefix + keys[key]: rest.pop(key) for key in taken})
            own = {prefix + key for key in keys.values()}
            found.excused.extend(key for key in live if key.startswith(prefix) and key not in own)


def _convert(prefix: str, model: Any, wanted: Mapping[str, Any], rest: dict[str, Any]) -> None:
    """Rename and merge what is in `rest`, by the rules that `from_pretrained` follows."""
    base = model.base_model_prefix

    def rebased(key: str) -> str | None:
        names = key, f"{base}.{key}", key.removeprefix(f"{base}.")
        return next((name for name in names if name in wanted), None)

    # Since version 5, a model's files may be laid out differently from the model.
    if rest and (loading := sys.modules.get("transformers.core_model_loading")):
        rules = sys.modules["transformers.conversion_mapping"].get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        merges: dict[str, Any] = {}
        for key in sorted(rest, key=loading.dot_natural_key):
            renamed, pattern = loading.rename_source_key(key, renamings, converters)
            if (name := rebased(renamed)) and pattern is None:
                rest[prefix + name] = rest.pop(key)
            elif name:
                if name not in merges:
                    merges[name] = copy.deepcopy(by_pattern[pattern])
                merges[name].add_tensor(name, key, pattern, sharded.fit(rest.pop(key)))
        for name, merge in merges.items():
            for key, value in merge.convert(name, model=model, config=model.config).items():
                rest[prefix + key] = value[0] if isinstance(value, list) else value
    for key in list(rest):
        if name := rebased(key):
            rest[prefix + name] = rest.pop(key)


def _is_obsolete(model: Any, key: str) -> bool:
    """Whether it is a buffer that older versions stored, and that is now computed."""
    patterns = [*(model._keys_to_ignore_on_load_unexpected or ()), r"(position_ids|\.inv_freq)$"]
    return any(re.search(pattern, key) for pattern in patterns)
