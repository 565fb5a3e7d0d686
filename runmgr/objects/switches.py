"""The globals of libraries that decide the bits of a result: switches, hooks and stores."""

import fnmatch
import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

_Switch = tuple[Callable[[], Any], Callable[[Any], Any]]


def _in_backends(name: str) -> _Switch:
    *holders, attribute = name.split(".")
    owner = functools.reduce(getattr, holders, torch.backends)
    return functools.partial(getattr, owner, attribute), functools.partial(
        setattr, owner, attribute
    )


def _set_deterministic(level: int) -> None:
    torch.use_deterministic_algorithms(level > 0, warn_only=level == 1)


_SWITCHES: dict[str, _Switch] = {
    "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "deterministic_algorithms": (torch.get_deterministic_debug_mode, _set_deterministic),
    "matmul_precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "num_threads": (torch.get_num_threads, torch.set_num_threads),
    "flush_denormal": (lambda: not sys.float_info.min / 2, torch.set_flush_denormal),
}
_SWITCHES |= {
    f"{kind}_sdp": (
        getattr(torch.backends.cuda, f"{kind}_sdp_enabled"),
        getattr(torch.backends.cuda, f"enable_{kind}_sdp"),
    )
    for kind in ("flash", "mem_efficient", "math", "cudnn")
}
_SWITCHES |= {
    name: _in_backends(name)
    for name in (
        *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "mkldnn.enabled"),
        *("cudnn.allow_tf32", "cudnn.fp32_precision", "cuda.matmul.fp32_precision"),
    )
}


_HELD = {
    "torch.nn.modules.module": "_global_*hooks*",
    "torch.optim.optimizer": "_global_*hooks",
    "pyro.poutine.runtime": "_PYRO_PARAM_STORE",
}


def in_libraries() -> dict[str, Any]:
    """As roots."""
    spaces = {module: vars(sys.modules[module]) for module in _HELD if module in sys.modules}
    return {
        f"{module}:{name}": space[name]
        for module, space in spaces.items()
        for name in fnmatch.filter(space, _HELD[module])
    }


class Switches:
    """torch's, as the attributes of one object."""

    def read(self) -> dict[str, Any]:
        found = {}
        for name, (get, _) in _SWITCHES.items():
            # A version may lack one, or refuse the old name once the new one has been used.
            with suppress(AttributeError, AssertionError, RuntimeError):
                found[name] = sys.intern(value) if type(value := get()) is str else value
        return found

    def write(self, name: str, value: Any) -> None:
        if isinstance(value, int | str | torch.dtype):  # A switch cannot be deleted.
            _SWITCHES[name][1](value)
