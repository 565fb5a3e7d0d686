"""Whether a module, an optimizer or a scheduler is saved or loaded by code other than torch's.

Such code need not give back the bits that it was given: it may round, leave out or reset. So it
runs, for what only it can reach, and then a *plain load* puts back what the object really held.
"""

from collections.abc import Collection
from typing import Any

# Of each: methods, and the attributes that hold hooks.
_SAVING = (
    ("state_dict", "_save_to_state_dict"),
    ("_state_dict_hooks", "_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks"),
)
_LOADING = (
    ("load_state_dict", "_load_from_state_dict", "set_extra_state"),
    (
        *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
        *("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks"),
    ),
)


def _is_torchs(function: Any) -> bool:
    function = getattr(function, "hook", function)
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return module.startswith("torch.") and not module.startswith("torch.distributed.optim")


def _has_own(values: Collection[Any], methods: tuple[str, ...], hooks: tuple[str, ...]) -> bool:
    kinds, dicts = set(map(type, values)), list(map(vars, values))
    found = [getattr(kind, name) for kind in kinds for name in methods if hasattr(kind, name)]
    found += [own[methods[0]] for own in dicts if methods[0] in own]
    found += [
        each for name in hooks for own in dicts if own.get(name) for each in own[name].values()
    ]
    return not all(map(_is_torchs, found))


def saves(*values: Any) -> bool:
    return _has_own(values, *_SAVING)


def loads(*values: Any) -> bool:
    return _has_own(values, *_LOADING)
