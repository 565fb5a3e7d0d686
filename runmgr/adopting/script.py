"""Running a script as `python` would, and adopting it if it knows nothing of runmgr."""

import importlib.util
import os
import runpy
from contextlib import ExitStack
from pathlib import Path

from runmgr.adopting.adoption import Adoption
from runmgr.adopting.spawned import passing_stops_on
from runmgr.adopting.survey import Survey
from runmgr.store.launcher import Launch


def _file_of(module: str) -> Path:
    spec = importlib.util.find_spec(module)
    if spec and spec.submodule_search_locations:
        spec = importlib.util.find_spec(f"{module}.__main__")
    return Path(spec.origin if spec and spec.origin else module)


def run_as_main(target: str, is_module: bool, launch: Launch, is_driven: bool = True) -> None:
    """Unless it `is_driven`, it gets the same seed and scratch files, and nothing else."""
    file = _file_of(target) if is_module else Path(os.path.abspath(target))
    with ExitStack() as stack:
        stack.enter_context(passing_stops_on(launch.folder))
        if not (survey := Survey(file)).knows_runmgr:
            adoption = Adoption(file, survey if is_driven else None, launch, {}, stack)
            stack.enter_context(adoption.around_work())
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
