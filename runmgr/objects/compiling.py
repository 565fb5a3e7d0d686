"""What training has passed to `torch.compile`, so that a resume can do the same.

Compiled code gives other bits than eager code does.
"""

import types
from typing import Any

import torch

from runmgr.errors import Misfit
from runmgr.objects import authors, instances

OPTIONS = "(compiled with)"  # Among the fields of a stored module.


def options_of(value: Any) -> dict[str, Any] | None:
    """The keywords with which this function or module was compiled. None if it was not."""
    if type(value) is types.FunctionType and _is_dynamos(value):
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        context = cells["self"].cell_contents if "self" in cells else None
    else:
        context = instances.own_dict(value).get("dynamo_ctx")
    chain, link = [], instances.own_dict(context).get("callback")
    while link:  # Wrappers, the last of which has the backend.
        chain.append(link)
        last = instances.own_dict(link)
        link = last.get("_torchdynamo_orig_backend", last.get("_torchdynamo_orig_callable"))
    if not chain:
        return None
    found = {
        "fullgraph": type(chain[1]).__name__ == "ConvertFrameAssert",
        "dynamic": vars(context).get("_dynamic", last.get("dynamic")),
    }
    if "config" in last:
        return found | {"options": dict(last["config"])}
    backend = last.get("compiler_fn", chain[-1])
    is_named = type(backend) is types.FunctionType and not authors.is_users(backend)
    backend = last.get("compiler_name", backend) if is_named else backend
    return found | {"backend": backend} | last.get("kwargs", {})


def _is_dynamos(function: types.FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith("torch._dynamo.")


def source_of(compiled: Any) -> Any:
    """Of a function."""
    while type(compiled) is types.FunctionType and _is_dynamos(compiled):
        compiled = vars(compiled).get("__wrapped__")
    return compiled


def made(source: Any, keywords: dict[str, Any]) -> Any:
    """An option that is text may name a program to run, which no checkpoint may do."""
    options = keywords.get("options") or {}
    if texts := [name for name, value in options.items() if type(value) not in (bool, int, float)]:
        raise Misfit(f"it was compiled with the option {texts[0]}. Compile it before the loop.")
    try:
        return torch.compile(source, **keywords)
    except Exception as error:
        raise Misfit(f"torch.compile refuses it now ({error})") from None
