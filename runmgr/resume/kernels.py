"""The history of torch's compiler, which no checkpoint can hold.

Once a size has varied, it makes a kernel for all sizes, tuned to the batch at hand, and uses that
from then on. A new process meets the sizes in another order, so its kernels may round differently.
"""

import enum
import functools
import re
import sys
from contextlib import suppress
from pathlib import Path

DOUBT = (
    "torch.compile has made kernels for varying sizes. Those depend on the batches that a process "
    "has seen, so results may now round differently. With dynamic=False they do not"
)
_SYMBOL = re.compile(rb"^ +s\d+ = ", re.MULTILINE)  # As the generated code names a size.


class Kernels(enum.IntEnum):
    NONE = 0
    FIXED = 1
    FREE = 2  # Some take any size.


def so_far() -> Kernels:
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    return max(
        (_in(each.__file__) for each in cache.modules) if cache else (), default=Kernels.NONE
    )


@functools.cache
def _in(file: str) -> Kernels:
    with suppress(OSError):  # If the cache has been cleared, nothing speaks for them.
        if not _SYMBOL.search(Path(file).read_bytes()):
            return Kernels.FIXED
    return Kernels.FREE
