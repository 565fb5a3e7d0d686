"""What a script sends to TensorBoard, W&B or MLflow, as the metrics of its run."""

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from runmgr import patching
from runmgr.adopting.importing import Imports


def _scalar(writer: Any, tag: str, scalar_value: Any, *more: Any, **options: Any) -> Any:
    return {tag: scalar_value}


def _scalars(writer: Any, main_tag: str, tag_scalar_dict: Any, *more: Any, **options: Any) -> Any:
    return {main_tag: tag_scalar_dict}


def _wandb(run: Any, data: Any, *more: Any, **options: Any) -> Any:
    return data


def _metric(key: str, value: Any, *more: Any, **options: Any) -> Any:
    return {key: value}


def _metrics(metrics: Any, *more: Any, **options: Any) -> Any:
    return metrics


# A module, a class in it if any, a function, and how to read that function's arguments.
_SINKS: list[tuple[str, str, str, Callable[..., Any]]] = [
    ("torch.utils.tensorboard.writer", "SummaryWriter", "add_scalar", _scalar),
    ("torch.utils.tensorboard.writer", "SummaryWriter", "add_scalars", _scalars),
    ("tensorboardX.writer", "SummaryWriter", "add_scalar", _scalar),
    ("tensorboardX.writer", "SummaryWriter", "add_scalars", _scalars),
    ("wandb.sdk.wandb_run", "Run", "log", _wandb),
    ("mlflow", "", "log_metric", _metric),
    ("mlflow", "", "log_metrics", _metrics),
]


def _flat(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in values.items():
        found |= (
            _flat(value, f"{prefix}{name}/")
            if isinstance(value, Mapping)
            else {f"{prefix}{name}": value}
        )
    return found


def listen(imports: Imports, stack: ExitStack, log: Callable[[dict[str, Any]], None]) -> None:
    def watch(kind: str, name: str, read: Callable[..., Any], module: Any) -> None:
        def both(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            result = original(*arguments, **options)
            log(_flat(read(*arguments, **options)))
            return result

        stack.enter_context(patching.wrapped(getattr(module, kind) if kind else module, name, both))

    for module, *rest in _SINKS:
        imports.after(module, functools.partial(watch, *rest))  # type: ignore[arg-type]
