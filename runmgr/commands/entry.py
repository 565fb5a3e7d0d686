"""Finding an experiment's code, and calling it."""

import importlib
import importlib.util
import os
import symtable
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from runmgr.attempt import prelude
from runmgr.config.experiment import entry_file, is_script_entry, with_entry_file
from runmgr.config.hparams import Values, plain
from runmgr.config.settings import read_settings
from runmgr.errors import ConfigError
from runmgr.messages import failing_to, suggestion
from runmgr.run import Run
from runmgr.store.code import read_frozen
from runmgr.store.paths import RunFolder, shown


def check_entry(entry: str) -> None:
    """As far as that can be done without running any of it."""
    target, _, name = entry.rpartition(":")
    if not (file := entry_file(entry)):
        top = target.partition(".")[0]
        if not (
            top.isidentifier()
            and (Path(top).is_dir() or Path(f"{top}.py").is_file() or importlib.util.find_spec(top))
        ):
            raise ConfigError(f"runmgr.entry: there is no module {top}.")
        return
    if not file.is_file() and is_script_entry(entry):
        raise ConfigError(f"There is no script {shown(file)}.")
    if not file.is_file():
        raise ConfigError(
            f"The experiment's code, {shown(file)}, does not exist. Write it, or set runmgr.entry."
        )
    with failing_to(f"read {shown(file)}"):
        source = file.read_bytes()
    try:
        names = symtable.symtable(source, str(file), "exec").get_identifiers()  # type: ignore[arg-type]
    except SyntaxError as error:
        raise ConfigError(f"{shown(file)}:{error.lineno}: {error.msg}.") from None
    if name not in names and b"import *" not in source and not is_script_entry(entry):
        raise _undefined(shown(file), name, names)


def _undefined(place: str, name: str, names: Any) -> ConfigError:
    return ConfigError(
        f"{place} defines no {name}.{suggestion(name, names)} It needs `def {name}(run):`."
    )


def _import_file(file: Path) -> Any:
    # Under its own name where possible, so that spawned workers can import it too.
    name = file.stem
    known = sys.modules.get(name)
    if known and Path(getattr(known, "__file__", None) or "") != file:
        name = f"_experiment_{name}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextmanager
def search_path(folder: RunFolder, entry: str, frozen: bool) -> Iterator[str]:
    """Put the code's folder and the working directory on the path. Yields the entry to load."""
    file, before = entry_file(entry), list(sys.path)
    paths = [str(file.parent)] if file else []
    paths += [os.getcwd(), *before]
    if frozen and (copy := read_frozen(folder)):
        # The frozen copies come first, so that they win over an editable install of the checkout.
        installed = [each for each in (folder.code, folder.code / "src") if each.is_dir()]
        copies = [copy.inside(folder, os.path.abspath(path)) for path in paths]
        live = [path for path, its_copy in zip(paths, copies, strict=True) if not its_copy]
        paths = [*map(str, filter(None, [*copies, *installed])), *live]
        entry = with_entry_file(entry, copy.inside(folder, file) or file) if file else entry
    sys.path[:] = dict.fromkeys(paths)
    try:
        yield entry
    finally:
        sys.path[:] = before


def call_entry(
    run: Run,
    entry: str,
    frozen: bool = False,
    testing: bool = False,
    inside: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> None:
    """Enter the run, unless that has been done, and call its code within `inside()`."""
    main: Any = None
    with ExitStack() as stack:
        path = ExitStack()

        def load(values: Values) -> None:
            nonlocal main
            found = path.enter_context(search_path(RunFolder(run.path), entry, frozen))
            main = _import_main(found, read_settings(values).seed)

        stack.enter_context(path)
        if run._attempt:
            load(plain(run.hparams))
        else:
            with prelude.arranged(load):
                stack.enter_context(run)
        stack.enter_context(path)  # Again, so that it is left before the run is.
        stack.enter_context(inside())
        _call_main(main, run, entry, testing)


def _import_main(entry: str, seed: int) -> Any:
    import torch

    from runmgr.objects import rng

    target, _, name = entry.rpartition(":")
    file, cpu = entry_file(entry), torch.device("cpu")
    before = rng.capture(cpu, alone=True)
    rng.seed_all(seed)  # The import may draw numbers too.
    try:
        module = _import_file(file) if file else importlib.import_module(target)
    except ModuleNotFoundError as error:
        if not f"{target}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(f"runmgr.entry: there is no module {target}.") from None
    finally:
        rng.apply(before, cpu, alone=True)
    if not callable(main := getattr(module, name, None)):
        raise _undefined(target, name, vars(module))
    return main


def _call_main(main: Any, run: Run, entry: str, testing: bool) -> None:
    from runmgr.objects import rng
    from runmgr.solver import Solver

    # After the import, which may draw numbers in a sweep's first run and none in its later ones.
    rng.seed_all(read_settings(plain(run.hparams)).seed)
    if isinstance(main, type) and issubclass(main, Solver):
        main(run, "test" if testing else "train").solve()
    elif testing:
        name = entry.rpartition(":")[2]
        raise ConfigError(f"--test needs an entry that is a Solver, and {name} is a function.")
    else:
        main(run)
