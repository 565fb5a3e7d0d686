"""The Trainer of the package `pytorch_lightning`, which is Lightning under other names.

So this is `runmgr.integrations.lightning`, loaded a second time with those names in its imports.
"""

import builtins
import importlib
import importlib.util
import sys
from typing import Any

__all__ = ["RunMixin", "Trainer"]

_THEIRS = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}
_OURS = "runmgr.integrations._lightning"


def _twin(name: str) -> Any:
    twin_name = name.replace("lightning", "pl_twin", 1)
    if twin_name not in sys.modules:
        if name.startswith(f"{_OURS}."):
            _twin(_OURS)
        found = importlib.util.find_spec(name)
        spec = found and importlib.util.spec_from_file_location(twin_name, found.origin)
        assert spec and spec.loader
        sys.modules[twin_name] = module = importlib.util.module_from_spec(spec)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        spec.loader.exec_module(module)
    return sys.modules[twin_name]


def _import(name: str, scope: Any = None, own: Any = None, names: Any = (), level: int = 0) -> Any:
    if name == _OURS:
        vars(_twin(name)).update({each: _twin(f"{name}.{each}") for each in names})
    if name.startswith(_OURS):
        return _twin(name)
    if name == "lightning" and names == ("pytorch",):
        return type("Lightning", (), {"pytorch": importlib.import_module("pytorch_lightning")})
    for then, now in _THEIRS.items():
        name = name.replace(then, now, 1) if name.startswith(then) else name
    return __import__(name, scope, own, names, level)


RunMixin = _twin("runmgr.integrations.lightning").RunMixin
Trainer = _twin("runmgr.integrations.lightning").Trainer
