"""The globals of libraries that decide the bits of a result: switches, hooks and stores."""

import fnmatch
import functools
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from runmgr.errors import Misfit

_NONE = object()
_Switch = tuple[Callable[[], Any], Callable[[Any], Any]]


def _in_backends(name: str) -> _Switch:
    *holders, attribute = name.split(".")
    owner = functools.reduce(getattr, holders, torch.backends)
    return functools.partial(getattr, owner, attribute), functools.partial(
        setattr, owner, attribute
    )


def _set_deterministic(level: int) -> None:
    torch.use_deterministic_algorithms(level > 0, warn_only=level == 1)


def _default_device() -> str:
    """torch's own getter makes a tensor there, and also reports a `with torch.device` block."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return str(context.device) if context else ""


def _set_default_device(device: str) -> None:
    if device != _default_device():  # Setting it again would upset such a block.
        torch.set_default_device(device or None)


def _on_error(kind: str) -> _Switch:
    return lambda: dict(np.geterr())[kind], lambda how: np.seterr(**{kind: how})


_SWITCHES: dict[str, _Switch] = {
    "grad_enabled": (torch.is_grad_enabled, torch.set_grad_enabled),
    "detect_anomaly": (
        lambda: torch.is_anomaly_enabled() * (1 + torch.is_anomaly_check_nan_enabled()),
        lambda level: torch.set_anomaly_enabled(level > 0, level != 1),
    ),
    **{f"numpy_{kind}": _on_error(kind) for kind in np.geterr()},
    "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "default_device": (_default_device, _set_default_device),
    "deterministic_algorithms": (torch.get_deterministic_debug_mode, _set_deterministic),
    "matmul_precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "num_threads": (torch.get_num_threads, torch.set_num_threads),
    "flush_denormal": (lambda: not sys.float_info.min / 2, torch.set_flush_denormal),
    "fastpath": (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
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
    """Those of torch and NumPy, and the working directory, as the attributes of one object."""

    def __init__(self) -> None:
        self._home: str | None = None  # A checkpoint has the way from here, so that a run can move.
        self._all: dict[str, _Switch] = {**_SWITCHES, "directory": (self._directory, self._go_to)}

    def _directory(self) -> str:
        self._home = self._home or os.getcwd()
        return os.path.relpath(os.getcwd(), self._home)

    def _go_to(self, way: str) -> None:
        try:
            os.chdir(wanted := os.path.normpath(os.path.join(self._home or "", way)))
        except OSError as error:
            if self._directory() == ".":  # Else the code has gone to a temporary one of its own.
                raise Misfit(f"training had gone to {wanted}: {error.strerror}") from None

    def read(self) -> dict[str, Any]:
        found = {}
        for name, (get, _) in self._all.items():
            # A version may lack one, or refuse the old name once the new one has been used.
            with suppress(AttributeError, AssertionError, RuntimeError, FileNotFoundError):
                found[name] = sys.intern(value) if type(value := get()) is str else value
        return found

    def write(self, name: str, value: Any) -> None:
        if isinstance(value, int | str | torch.dtype):  # A switch cannot be deleted.
            self._all[name][1](value)


class Assigned(Switches):
    """One attribute or item of a library's that the user's code assigns, as the only attribute."""

    def __init__(self, owner: Any, name: str, is_item: bool) -> None:
        self._owner, self._name, self._is_item = owner, name, is_item
        self._computed: Any = None  # The search compares addresses, so an equal one is kept.

    def read(self) -> dict[str, Any]:
        owner, name = self._owner, self._name
        if owner is os.environ:
            value = self._same(owner.get(name, _NONE))
        elif self._is_item:
            value = dict.get(owner, name, _NONE)
        else:
            value = inspect.getattr_static(owner, name, _NONE)
            is_computed = inspect.isfunction(type(owner).__setattr__)
            is_computed |= inspect.isdatadescriptor(value)
            if is_computed and not isinstance(owner, type):
                value = _NONE
                with suppress(AttributeError, AssertionError, RuntimeError):
                    value = self._same(getattr(owner, name))
        return {} if value is _NONE else {name: value}

    def _same(self, value: Any) -> Any:
        is_alike = type(value) is type(self._computed) and type(value) in (str, int, float)
        if not (is_alike and value == self._computed):
            self._computed = value
        return self._computed

    def write(self, name: str, value: Any) -> None:
        if name == self._name and self._is_item:
            self._owner[name] = value
        elif name == self._name:
            setattr(self._owner, name, value)

    def delete(self) -> None:
        with suppress(AttributeError, KeyError):
            self._owner.pop(self._name) if self._is_item else delattr(self._owner, self._name)
