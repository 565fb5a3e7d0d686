"""How the versions of our libraries differ. No other file asks for a library's version.

The store uses this file too, so it must not import torch.
"""

import re
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any


def filelock_trusts_clocks() -> bool:
    """Before 4.1 it expires a lease by the file's age, which is wrong where clocks disagree."""
    return _filelock_version() < (4, 1)


def filelock_trusts_pids() -> bool:
    """Before 4.1 it records no pid namespace, so a holder in another container seems dead."""
    return _filelock_version() < (4, 1)


def _filelock_version() -> tuple[int, ...]:
    import filelock

    return tuple(map(int, filelock.__version__.split(".")[:2]))


def casting_optimizer_state() -> AbstractContextManager[Any]:
    """Let `load_state_dict` cast to the parameters' types, without the warning of torch 2.16."""
    preserve = getattr(sys.modules["torch.optim"], "preserve_state_dtype_on_load", None)
    return preserve(False) if preserve else nullcontext()


def graph_types() -> tuple[type, ...]:
    """The classes that capture a device's work. Old versions of torch have only CUDA's."""
    torch = sys.modules["torch"]
    general = getattr(torch.accelerator, "Graph", None)
    return (torch.cuda.CUDAGraph, general) if general else (torch.cuda.CUDAGraph,)


def device_error() -> type[Exception]:
    """What a failed call to an accelerator raises. Old versions of torch have no class for it."""
    return getattr(sys.modules["torch"], "AcceleratorError", RuntimeError)


def listening_on(descriptor: int) -> dict[str, Any]:
    """The options that make a TCPStore serve on an open socket."""
    # torch 2.6 can do that only with its older server. 2.13 is the first seen to do it with libuv.
    return {"master_listen_fd": descriptor, "use_libuv": sys.modules["torch"].__version__ >= "2.13"}


# The first version that works, and the first that is too new.
FRAMEWORKS = {"lightning": ((2, 5), (3, 0)), "transformers": ((5, 3), (6, 0))}


def refusal_of(framework: str, package: str, version: str) -> str | None:
    """Why runmgr cannot drive the Trainer of this version, if so."""
    first, beyond = FRAMEWORKS[framework]
    if first <= tuple(map(int, re.findall(r"\d+", version)[:2])) < beyond:
        return None
    return (
        f"runmgr cannot resume the Trainer of {package} {version}. Install a version that it can:  "
        f"pip install '{package}>={first[0]}.{first[1]},<{beyond[0]}'"
    )


def is_instance(value: object, module: str, name: str) -> bool:
    """Of a library's class, which is not imported for this: until it is, it has no instances."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))
