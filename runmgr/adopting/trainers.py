"""Giving the `RunMixin` to every Trainer that a script makes, of whatever subclass."""

import functools
import importlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from runmgr import patching
from runmgr.adopting.importing import Imports

# The module of each framework's Trainer, and our integration for it.
_TRAINERS = {
    "transformers.trainer": "transformers",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "pytorch_lightning",
}


@functools.cache
def _mixed(mixin: type, kind: type) -> type:
    def reduced(trainer: Any, protocol: int) -> Any:
        return object.__new__, (kind,), trainer.__getstate__()  # For a spawned worker.

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind)(kind.__name__, (mixin, kind), names | {"__reduce_ex__": reduced})


def adopt(imports: Imports, stack: ExitStack, on_trainer: Callable[[], None]) -> None:
    def watch(integration: str, module: Any) -> None:
        def made(init: Callable[..., None], trainer: Any, *arguments: Any, **options: Any) -> None:
            on_trainer()
            init(trainer, *arguments, **options)
            mixin = importlib.import_module(f"runmgr.integrations.{integration}").RunMixin
            if not isinstance(trainer, mixin):
                trainer.__class__ = _mixed(mixin, trainer.__class__)
                trainer._join_run(None, None)

        stack.enter_context(patching.wrapped(module.Trainer, "__init__", made))

    for module, integration in _TRAINERS.items():
        imports.after(module, functools.partial(watch, integration))
