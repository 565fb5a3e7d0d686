"""What runmgr knows of libraries' classes: which are services, and which attributes are plumbing.

docs/guides/state.md shows the same list to users.
"""

import functools
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

Answer = TypeVar("Answer")

# A service belongs to one process, and is left as the code makes it. By package, module or class.
_SERVICES = """
    logging loguru warnings tqdm rich matplotlib pygame IPython ipykernel _pytest
    cProfile _lsprof os._Environ
    tempfile _csv.writer csv.DictWriter contextlib.ExitStack builtins.BaseException
    _thread threading concurrent asyncio subprocess multiprocessing.pool multiprocessing.queues
    multiprocessing.synchronize multiprocessing.connection multiprocessing.context _multiprocessing
    filelock select
    _socket ssl http urllib3 requests httpx boto3 botocore fsspec huggingface_hub sqlite3 redis
    tensorboard tensorboardX wandb mlflow comet_ml neptune clearml aim hydra runmgr
    optuna.progress_bar optuna.artifacts
    torch.utils.tensorboard torch.profiler torch.autograd.profiler torch.cuda.streams
    torch.cuda.graphs torch.Stream torch.Event torch.distributed.device_mesh
    torch.distributed.distributed_c10d torch.distributed.fsdp torch.distributed._composable
    torch._C._distributed_c10d torch._dynamo
    accelerate.accelerator accelerate.state accelerate.tracking
    transformers.trainer.Trainer transformers.trainer_callback.CallbackHandler
    transformers.trainer_callback.ProgressCallback transformers.trainer_callback.TrainerState
    transformers.trainer_callback.TrainerControl transformers.integrations.integration_utils
    lightning.pytorch.trainer lightning.pytorch.loops lightning.pytorch.strategies
    lightning.pytorch.plugins lightning.pytorch.loggers lightning.pytorch.profilers
    lightning.pytorch.cli lightning.pytorch.core.optimizer lightning.pytorch.callbacks.progress
    lightning.pytorch.callbacks.timer lightning.pytorch.callbacks.model_checkpoint
    lightning.fabric.fabric lightning.fabric.loggers
"""
_DATA_AMONG_THEM = """
    runmgr.solver.Solver runmgr.checkpoint runmgr.store runmgr.objects.records
    runmgr.data.libraries threading.Condition
"""
# The user's code may count or average in attributes that it gives one of these.
_EXTENDED = "logging.Logger tqdm tensorboardX torch.utils.tensorboard"
# Their state lies in another process or in a file.
_CLOSED = """
    h5py lmdb mmap multiprocessing.process multiprocessing.managers _ctypes
    optuna.storages._rdb optuna.storages._cached_storage
    optuna.storages._grpc optuna.storages.journal
"""
# Their attributes are mostly caches. What they give to pickle is their content.
_WHOLE = "pandas pyarrow PIL"
# They never change, so a save need not read them. Some are files of any size.
_FIXED = """
    pyarrow.lib._PandasConvertible pyarrow.lib.Schema pyarrow.lib.DataType
    datasets.table.Table torch.jit.ScriptFunction builtins.safe_open
    re.Match _struct.Struct _json posix.DirEntry
"""
# Their `__del__` only lets go of memory.
_HARMLESS_DEL = "datasets.arrow_dataset.Dataset _io.StringIO"

# Attributes that belong to one process, each with its value in an object that is made anew.
_PLUMBING: dict[str, dict[str, Any]] = {
    "torch.nn.modules.module.Module": {"training": True},  # A facet of its own.
    "torch.optim.optimizer.Optimizer": dict.fromkeys(["step", "_opt_called"], ...),
    "torch.utils.data.dataloader.DataLoader": {"_iterator": None},
    "torchdata.stateful_dataloader.stateful_dataloader.StatefulDataLoader": {
        "next_iter_state": None,
        "_initial_iter_for_state_dict": False,
    },
    "lightning.pytorch.core.module.LightningModule": dict.fromkeys(
        ["_current_fx_name", "_metric_attributes", "_device", "_dtype"], ...
    ),
    "threading.Condition": {"_waiters": deque()},
    "runmgr.checkpoint.Checkpoint": {"_on_load": None, "_annotations": None},
    "runmgr.solver.Solver": dict.fromkeys(["seconds", "_lap_began"], ...),
}
# Of these, only what they wrap is the user's.
_WRAPPERS = """
    torch.nn.parallel torch._dynamo.eval_frame.OptimizedModule torch.jit
    accelerate.data_loader.DataLoaderAdapter accelerate.optimizer accelerate.scheduler
"""
WRAPPED = frozenset({"_modules", "base_dataloader", "iteration", "optimizer", "scheduler"})
# A DataLoader that is made again keeps these as today's code gives them.
LOADER_OPTIONS = frozenset(
    "num_workers prefetch_factor persistent_workers pin_memory timeout "  # noqa: SIM905
    "_DataLoader__multiprocessing_context".split()
)
# If an object that training has made holds one, and the code makes it no other, it gets a new one.
SPARES: dict[str, Callable[[str | None], Any]] = {
    "logging:Logger": logging.getLogger,
    "logging:RootLogger": logging.getLogger,
    "_thread:lock": lambda name: threading.Lock(),
    "_thread:RLock": lambda name: threading.RLock(),
}
_ALIASES = {"pytorch_lightning": "lightning.pytorch", "lightning_fabric": "lightning.fabric"}


def per_class(function: Callable[[Any], Answer]) -> Callable[[Any], Answer]:
    return functools.lru_cache(4096)(function)


def _names(kind: type) -> list[str]:
    return [_in_one_spelling(f"{base.__module__}.{base.__name__}") for base in kind.__mro__]


def _in_one_spelling(name: str) -> str:
    package, dot, rest = name.partition(".")
    return _ALIASES.get(package, package) + dot + rest


def _is_among(names: Iterable[str], table: str) -> bool:
    prefixes = tuple(f"{each}." for each in table.split())
    return any(f"{name}.".startswith(prefixes) for name in names)


@per_class
def is_service(kind: type) -> bool:
    names = [name for name in _names(kind) if not _is_among([name], _DATA_AMONG_THEM)]
    return _is_among(names, _SERVICES)


@functools.lru_cache(1024)
def is_listed(module: str) -> bool:
    return _is_among([_in_one_spelling(module)], _SERVICES)


def may_be_extended(kind: type) -> bool:
    return _is_among(_names(kind), _EXTENDED)


def counts_of(kind: type) -> set[str]:
    """The attributes that a progress bar's `update` adds to. Code may read them."""
    return {"n", "last_print_n"} if _is_among(_names(kind), "tqdm") else set()


def is_closed(kind: type) -> bool:
    return _is_among(_names(kind), _CLOSED)


@per_class
def is_whole(kind: type) -> bool:
    return _is_among(_names(kind), _WHOLE) and not _is_among(_names(kind), "pandas.core.groupby")


@per_class
def is_fixed(kind: type) -> bool:
    return _is_among(_names(kind), _FIXED)


def has_finalizer(kind: type) -> bool:
    return hasattr(kind, "__del__") and not _is_among(_names(kind)[:1], _HARMLESS_DEL)


def is_wrapper(kind: type) -> bool:
    return _is_among(_names(kind), _WRAPPERS)


def plumbing(kind: type) -> dict[str, Any]:
    """`...` stands for an attribute that a new object does without."""
    return {key: value for name in _names(kind) for key, value in _PLUMBING.get(name, {}).items()}
