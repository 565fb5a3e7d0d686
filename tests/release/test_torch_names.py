"""The private names of torch that runmgr uses. Any release of torch may move one of them.

Many are read with a default or compared as text, so a move would otherwise pass in silence.
"""

import ast
import collections
import importlib
import re
import sys
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler

from tests.support import REPOSITORY, in_child


def module():
    return nn.Linear(1, 1)


def optimizer():
    return torch.optim.SGD(module().parameters())


def scheduler():
    return lr_scheduler.StepLR(optimizer(), 1)


def stepped():
    (found := scheduler().optimizer).step()
    return found


def batches():
    return iter(torch.utils.data.DataLoader([0], num_workers=1))


def ddp():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return nn.parallel.DistributedDataParallel(module())


def dtensor():
    return importlib.import_module("torch.distributed.tensor").DTensor


def wrappers():
    return importlib.import_module("torch.distributed.algorithms._checkpoint.checkpoint_wrapper")


def checkpointed():
    wrapped = wrappers().checkpoint_wrapper(module())
    assert isinstance(wrapped, wrappers().ActivationWrapper)
    return wrapped


def compiled():
    wrapped = torch.compile(module(), backend="eager")
    assert isinstance(wrapped, importlib.import_module("torch._dynamo.eval_frame").OptimizedModule)
    return wrapped


def state_keys():
    class WithExtraState(nn.Module):
        def get_extra_state(self):
            return 1

    return types.SimpleNamespace(**WithExtraState().state_dict())


def pruned():
    keys = prune.identity(module(), "weight").state_dict()
    return types.SimpleNamespace(**{key.removeprefix("weight"): key for key in keys})


# Each name, and a function that gives an object which must have it.
OWNERS = {
    "_BaseDataLoaderIter": lambda: torch.utils.data.dataloader,
    "_C": lambda: torch._C.DisableTorchFunctionSubclass and torch,
    "_GLOBAL_DEVICE_CONTEXT": lambda: torch,
    "__create_chunk_list__": dtensor,
    "__tensor_flatten__": dtensor,
    "__tensor_unflatten__": dtensor,
    "__torch_dispatch__": lambda: torch.Tensor,
    "_base": lambda: torch.Tensor,
    "_backward_cls": lambda: type("Mine", (torch.autograd.Function,), {}),
    "_backward_hooks": module,
    "_buffers": module,
    "_build_params_for_reducer": ddp,
    "_checkpoint": lambda: wrappers() and torch.distributed.algorithms,
    "_checkpoint_wrapped_module": checkpointed,
    "_distributed_c10d": lambda: torch._C,
    "_comm_hooks": ddp,
    "_dataset": batches,
    "_device_types": lambda: dist.ProcessGroup,
    "_enabled": lambda: torch.autocast("cpu"),
    "_dynamo": lambda: torch,
    "_extra_state": state_keys,
    "_foreach_copy_": lambda: torch,
    "_foreach_max": lambda: torch,
    "_forward_hooks": module,
    "_forward_pre_hooks": module,
    "_get_backend": lambda: dist.ProcessGroup,
    "_get_iterator": lambda: torch.utils.data.DataLoader,
    "_has_rebuilt_buckets": ddp,
    "_inductor": lambda: importlib.import_module("torch._inductor.codecache").PyCodeCache and torch,
    "_indices": lambda: torch.Tensor,
    "_is_any_autocast_enabled": lambda: torch._C,
    "_iterator": lambda: torch.utils.data.DataLoader([]),
    "_last_lr": scheduler,
    "_load_from_state_dict": module,
    "_load_state_dict_post_hooks": module,
    "_load_state_dict_pre_hooks": module,
    "_mask": pruned,
    "_metadata": lambda: module().state_dict(),
    "_modules": module,
    "_nn": lambda: torch._C,
    "_non_persistent_buffers_set": module,
    "_optimizer_load_state_dict_pre_hooks": optimizer,
    "_optimizer_load_state_dict_post_hooks": optimizer,
    "_save_to_state_dict": module,
    "_state_dict_hooks": module,
    "_num_yielded": lambda: iter(torch.utils.data.DataLoader([])),
    "_optimizer_state_dict_post_hooks": optimizer,
    "_optimizer_state_dict_pre_hooks": optimizer,
    "_optimizer_step_pre_hooks": optimizer,
    "_orig": pruned,
    "_orig_mod": compiled,
    "_parameters": module,
    "_persistent_workers": batches,
    "_post_accumulate_grad_hooks": lambda: module().weight,
    "_autograd_hook": lambda: ddp().reducer,
    "_get_zeros_like_grad_buckets": lambda: ddp().reducer,
    "_rebuild_buckets": lambda: ddp().reducer,
    "_schedulers": lambda: lr_scheduler.ChainedScheduler([scheduler()]),
    "_values": lambda: torch.Tensor,
    "_version": lambda: module().weight,
    "_wrapped_by_lr_sched": lambda: scheduler().optimizer.step,
    "_workers": batches,
    "_num_workers": batches,
    "_sampler_iter": batches,
    "_shutdown": batches,
    "_WrappedHook": lambda: nn.modules.module,
    "_ops": lambda: torch._ops.OperatorBase and torch._ops.OpOverloadPacket and torch,
    "_opt_called": stepped,
    **dict.fromkeys(
        "_index_sampler _next_index _next_data _get_data _try_put_index _tasks_outstanding "  # noqa: SIM905
        "_task_info _send_idx _rcvd_idx _prefetch_factor _worker_pids_set "
        "_worker_queue_idx_cycle".split(),
        batches,
    ),
    "_dataset_fetcher": lambda: iter(torch.utils.data.DataLoader([])),
    "_DatasetKind": lambda: torch.utils.data,
    "_utils": lambda: torch.utils.data,
    "_set_worker_pids": lambda: torch.utils.data._utils.signal_handling,
    "_remove_worker_pids": lambda: torch.utils.data._utils.signal_handling,
    "_pytree": lambda: torch.utils,
}

# Names that look private, but are not torch's.
OTHERS = {
    "__annotate__",
    "__length_hint__",
    "__dataclass_fields__",
    "__delete__",
    "__func__",
    "__getitems__",
    "__main__",
    "__members__",
    "__objclass__",
    "__metadata__",
    "__pycache__",
    "__self__",
    "__set__",
    "_name_",
    "_cache",
    "_forkserver",
    "_preload_modules",
    "_recv_bytes",
    "_tee_dataobject",
    "_waiters",
    "_experiment_",
    "_at_fork_reinit",
}
OTHERS |= {"_start_method", "_target"}  # multiprocessing's.
OTHERS |= {"_popen", "_shuffle", "_starting_state_dict"}  # multiprocessing, webdataset, datasets.
OTHERS |= {"__wrapped__", "__code__", "_SimpleCData", "_obj", "_monitor", "_mgr"}  # And pandas.
OTHERS |= {"_non_blocking", "_models", "_optimizers", "_custom_objects"}  # Accelerate's.
OTHERS |= {"_keys_to_ignore_on_load_unexpected", "_keys_to_ignore_on_save"}  # Transformers.
OTHERS |= {"_hparams_name", "_current_fx_name", "_metric_attributes", "_dtype"}  # Lightning.
OTHERS |= {"_abc_", "_inst", "_rand", "_run_module_as_main"}  # Python and NumPy.
OTHERS |= {"_exit_callbacks", "_GeneratorContextManager", "__path__", "__reduce_cython__"}
OTHERS |= {"__import__", "__runmgr__", "__turn__"}  # In a script's rewritten code.
OTHERS |= {"_bootstrap", "_bit_generator", "_iterator_finished"}  # Python, NumPy and torchdata.
OTHERS |= {"_initial_iter_for_state_dict"}  # torchdata's.
OTHERS |= {"_type_", "_PYRO_PARAM_STORE"}  # ctypes and Pyro.
OTHERS |= {"__weakref__", "__callback__", "_abc_impl", "_weakrefset"}  # Python's.
OTHERS |= {"_internal", "_save_config"}  # Hydra's.
OTHERS |= {"_optimizer_", "_forward_", "_backward_"}  # How the names of hooks begin.
OTHERS |= {"_self_", "_base_", "_BASE_"}  # Keys in the YAML files of other tools.
OTHERS |= {"_BaseGenericAlias", "_SpecialForm", "_lib"}  # typing's, and scipy's.
# Not in every version of torch. tests/state/test_compiling.py fails if their like is gone.
OTHERS |= {"_torchdynamo_orig_backend", "_torchdynamo_orig_callable", "_dynamic"}
OTHERS |= {"_remote_module_"}  # How the modules begin that old versions of torch generate.
OTHERS |= {"_sdp", "_sdp_enabled"}  # How the names of public switches end.
# The integrations' own tests pin the names of their frameworks.
INTEGRATIONS = "runmgr/integrations/"
# These name what old files hold, which no new torch can change.
READERS_OF_FILES = "runmgr/interchange/unpickle.py", "runmgr/interchange/importers/"


def pythons_own():
    def function():
        pass

    kinds = type, int, dict, Exception, collections.namedtuple("Row", ""), types.GeneratorType
    return {name for owner in (*kinds, function, sys, ast) for name in dir(owner)}


def private_names(source):
    """Those that the source defines, and those that it uses, each with a line."""
    defined, used = set(), {}
    for node in ast.walk(ast.parse(source)):
        text = ""
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                defined.add(name)
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                defined.add(name)
            case ast.Attribute(attr=text) | ast.alias(text) | ast.ImportFrom(str(text)):
                pass
            case ast.Constant(str(constant)) if re.fullmatch(r"[\w.]+", constant):
                text = constant
        used |= {part: node.lineno for part in text.split(".") if re.match("_+[a-zA-Z]", part)}
    return defined, used


@pytest.mark.parametrize("name", OWNERS)
def test_torch_still_has_the_private_name(name):
    def look():
        getattr(OWNERS[name](), name)

    result = in_child(look, code=None)
    assert result.code == 0, f"{name} has moved in torch {torch.__version__}:\n{result.err}"


def test_every_private_name_that_runmgr_borrows_is_listed():
    known, places = OWNERS.keys() | OTHERS | pythons_own(), {}
    for file in sorted((REPOSITORY / "runmgr").rglob("*.py")):
        defined, used = private_names(file.read_text(encoding="utf-8"))
        known |= defined
        if not (path := str(file.relative_to(REPOSITORY))).startswith(
            (*READERS_OF_FILES, INTEGRATIONS)
        ):
            places |= {name: f"{path}:{line}" for name, line in used.items()}
    unlisted = {name: place for name, place in places.items() if name not in known}
    assert not unlisted, "Add each to OWNERS if it is torch's, and else to OTHERS."


def test_the_scan_sees_attributes_imports_and_names_given_as_text():
    source = """
from torch._a import _b
import torch._c
model._d = getattr(model, "_e")
self._own = self._inherited
"""
    defined, used = private_names(source)
    assert (defined, set(used)) == ({"_own"}, {"_a", "_b", "_c", "_d", "_e", "_inherited"})
