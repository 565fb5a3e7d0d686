"""Generators that the set-up seeds from the system, as `np.random.default_rng()` does.

What it draws from one, such as a split, must be the same in every attempt. So each gets a seed that
is made from the run, the process and the calling function, and that no other gets.
"""

import multiprocessing
import os
import random
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import xxhash

from runmgr import patching
from runmgr.adopting.importing import Imports
from runmgr.store.provenance import launched_ranks
from runmgr.usercode import caller, is_users_file

_PASSING_ON = __name__, "runmgr.patching", "random"


def this_process() -> str:
    """Which of a run's processes it is, before they have met. Empty for the first."""
    rank, local = launched_ranks()[0], os.environ.get("LOCAL_RANK", "0")
    name = f" in {rank} {local} {multiprocessing.current_process().name}"
    return "" if name == " in 0 0 MainProcess" else name


class Entropy:
    """`os.urandom` and `secrets` are left alone, since keys are made from them."""

    def __init__(self, run: str, imports: Imports, stack: ExitStack) -> None:
        self.is_set_up = False  # From then on, the system gives the seeds again.
        self._run = run
        self._uses = Counter[str]()
        self._pids = {multiprocessing.current_process().name: os.getpid()}

        def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
            stack.enter_context(patching.wrapped(owner, name, around))

        wrap(random, "seed", lambda seed, a=None, *more, **rest: seed(self._or(a), *more, **rest))
        wrap(random.Random, "seed", self._for_python)
        imports.after("numpy.random", lambda m: wrap(m.bit_generator, "randbits", self._for_numpy))
        imports.after("torch", lambda torch: wrap(torch, "seed", self._for_torch))
        imports.after("torch", lambda torch: wrap(torch.random, "seed", self._for_torch))

    def _seed(self) -> int | None:
        """None in a helper process. What it draws is in no checkpoint, and would come again."""
        process, pid = multiprocessing.current_process(), os.getpid()
        if self.is_set_up or process.daemon or self._pids.setdefault(process.name, pid) != pid:
            return None
        who, frame = (self._run, this_process()), caller(_PASSING_ON)
        where = ascii([*who, frame.f_globals.get("__name__"), frame.f_code.co_qualname])
        self._uses[where] += 1
        return xxhash.xxh3_128_intdigest(where.encode(), self._uses[where])

    def _or(self, given: Any) -> Any:
        """Libraries draw the names of temporary files and the like from Python's generators."""
        if given is not None or self.is_set_up:
            return given
        return self._seed() if is_users_file(caller(_PASSING_ON).f_code.co_filename) else None

    def _for_python(self, seed: Any, generator: Any, a: Any = None, *more: Any, **rest: Any) -> Any:
        return seed(generator, self._or(a), *more, **rest)

    def _for_numpy(self, randbits: Callable[[int], int], count: int) -> int:
        return randbits(count) if (seed := self._seed()) is None else seed % 2**count

    def _for_torch(self, from_the_system: Callable[[], int]) -> int:
        if (seed := self._seed()) is None:
            return from_the_system()
        return int(sys.modules["torch"].manual_seed(seed % 2**64).initial_seed())
