"""A script's parsed arguments, as its hyperparameters."""

import argparse
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from runmgr import patching
from runmgr.adopting.importing import Imports
from runmgr.config import arguments, hydra
from runmgr.config.hparams import Values, plain
from runmgr.config.scalars import typed
from runmgr.config.settings import read_settings
from runmgr.errors import ConfigError

_OF_A_LAUNCHER = "local_rank", "local-rank"


class Arguments:
    """They are noted as they are parsed, before the script adds what it has computed."""

    def __init__(self, imports: Imports, stack: ExitStack, values: Values) -> None:
        self.values = values

        def watch(owner: Any, name: str, around: Callable[..., Any]) -> None:
            stack.enter_context(patching.wrapped(owner, name, around))

        watch(argparse.ArgumentParser, "parse_known_args", self._from_argparse)
        imports.after("tyro", lambda tyro: watch(tyro, "cli", self._from_tyro))
        imports.after(
            "hydra._internal.hydra", lambda module: watch(module, "run_job", self._from_hydra)
        )

    def found(self) -> Values:
        """If no parser has been seen, the command line's options stand for themselves."""
        if not self.values:
            for name, *values in arguments.essence(sys.argv[1:]):
                found = [typed(each) for each in values]
                self._note({name.lstrip("-+"): found[0] if len(found) == 1 else found or True})
        return self.values

    def _from_argparse(
        self, parse: Callable[..., Any], parser: Any, *given: Any, **options: Any
    ) -> Any:
        parsed, rest = parse(parser, *given, **options)
        # Hydra's and tyro's own options are none of the script's. LightningCLI tells its Trainer.
        is_librarys = type(parser).__module__.startswith(
            ("tyro", "jsonargparse", "lightning", "pytorch_lightning")
        )
        if not (is_librarys or hasattr(parsed, "hydra_help")):
            self._note(vars(parsed))
        return parsed, rest

    def _from_tyro(self, parse: Callable[..., Any], *given: Any, **options: Any) -> Any:
        parsed = parse(*given, **options)
        self._note(getattr(parsed, "__dict__", {}))
        return parsed

    def _from_hydra(
        self, run_job: Callable[..., Any], *, task_function: Any, **options: Any
    ) -> Any:
        def task(config: Any) -> Any:
            self._note(hydra.values_of(config, "runmgr"))
            return task_function(config)

        return run_job(task_function=task, **options)

    def _note(self, parsed: dict[str, Any]) -> None:
        for name, value in parsed.items():
            with suppress(ConfigError):  # The command line still tells the runs apart.
                if name not in _OF_A_LAUNCHER:
                    self.values[name] = plain(value)
        try:
            read_settings({"seed": self.values.get("seed", 0)})
        except ConfigError:  # Such as -1, for "choose one".
            self.values["own_seed"] = self.values.pop("seed")
