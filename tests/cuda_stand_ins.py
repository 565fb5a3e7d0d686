"""What CUDA does that matters to runmgr, acted out on the CPU. Install these in a child only."""

import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from runmgr import forks


class _Recorder(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.namespace == "aten" and not function.is_view:
            self._calls.append((function, args, kwargs or {}, result))
        return result


class Graph:
    """Like a CUDA graph, it replays on the same memory, with no hooks and no version counts."""

    def capture_begin(self):
        self._recorded = []
        self._recorder = _Recorder(self._recorded).__enter__()

    def capture_end(self):
        self._recorder.__exit__(None, None, None)
        self._calls = tree_map_only(torch.Tensor, lambda tensor: tensor.data, self._recorded)

    def replay(self):
        for function, args, kwargs, result in self._calls:
            new = function(*args, **kwargs)
            for target, source in zip(tree_leaves(result), tree_leaves(new), strict=True):
                if isinstance(target, torch.Tensor):
                    target.copy_(source)


def install_graphs():
    torch.cuda.CUDAGraph, torch.cuda.is_initialized = Graph, lambda: True


def can_another_thread_call_torch():
    found = []

    def ask():
        found.append(forks.held_off().acquire(timeout=0.3))
        if found[0]:
            forks.held_off().release()

    (thread := threading.Thread(target=ask)).start()
    thread.join()
    return found[0]


class RNNDropout:
    """As in cuDNN: a hidden generator, seeded anew from torch's after that one's state is set."""

    def __init__(self):
        self._hidden, set_state = None, torch.set_rng_state
        torch.set_rng_state = lambda state: (self._forget(), set_state(state))
        torch.cuda.is_initialized = lambda: True
        kind = type("Generator", (torch.Generator,), {"set_state": staticmethod(self._forget)})
        torch.cuda.default_generators = (kind(),)

    def _forget(self, state=None):
        self._hidden = None

    def __call__(self, x):
        if self._hidden is None:
            self._hidden = torch.Generator().manual_seed(int(torch.randint(2**62, ())))
        return x * (torch.rand(x.shape, generator=self._hidden) < 0.5)
