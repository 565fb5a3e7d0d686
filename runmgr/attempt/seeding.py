"""Seeding the global generators as a run is entered, but none that the script has seeded."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch

from runmgr import compat, python_random
from runmgr.config.hparams import Values
from runmgr.config.settings import read_settings
from runmgr.objects import rng
from runmgr.ranks.group import Ranks
from runmgr.ranks.lead import Role
from runmgr.resume.bookmarks import Generators

_LARGEST_SEED = 2**40  # Left alone, torch takes 64 bits from the system.


def _own_seed() -> int | None:
    return seed if (seed := torch.initial_seed()) < _LARGEST_SEED else None


def _unseeded() -> list[str]:
    own, bits = _own_seed(), vars(np.random.mtrand)["_rand"]._bit_generator
    is_seeded = {
        "torch": own is not None,
        # `np.random.seed` drops the sequence that the system's entropy went into.
        "numpy": type(bits) is not np.random.MT19937 or bits.seed_seq is None,
        "python": python_random.is_seeded(likely=own),
    }
    return [name for name in is_seeded if not is_seeded[name]]


@contextmanager
def for_a_run(values: Values, ranks: Ranks, role: Role, generators: Generators) -> Iterator[None]:
    seed, names = read_settings(values).seed, _unseeded()
    # Rank 0 decides, as the others may add their rank to the seed.
    used = ranks.first(_own_seed)
    if values.get("seed") is not None and used not in (None, seed):
        role.note(
            f"the script has seeded torch with {used}, but the hyperparameter seed={seed} wins"
        )
        names = ["torch", "numpy", "python"]
    elif used is not None:
        seed = used if values.get("seed") is None else seed
    before, bits = generators.global_state(), vars(np.random)["get_bit_generator"]()
    if "numpy" in names:
        vars(np.random)["set_bit_generator"](np.random.MT19937())
    for name in names:
        torch.manual_seed(seed) if name == "torch" else rng.seed_global(name, seed)
    try:
        yield
    finally:
        # Only if the run has seeded: else the code after it goes on as it would without runmgr.
        kept = {"numpy", "python"} - set(names) if "torch" in names else set(before) - set(names)
        if "numpy" in names:
            vars(np.random)["set_bit_generator"](bits)
        with suppress(compat.device_error()):  # It would hide the error that broke the device.
            generators.set_global_state({k: v for k, v in before.items() if k not in kept})
        if "python" in names:
            python_random.note_unseeded()
