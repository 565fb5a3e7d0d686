"""The global random generators of Python, NumPy, torch and the accelerator, and users' own."""

import random
import sys
from typing import Any

import numpy as np
import torch
import xxhash

GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def derive(*parts: int | str) -> int:
    """A 63-bit seed. Changing how would change the interrupted pass of an older run."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode()) >> 1


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def seed_global(name: str, seed: int) -> None:
    """Seed one of the generators that `capture` names."""
    if name == "python":
        random.seed(seed)
    elif name == "numpy":
        np.random.seed(seed % 2**32)
    elif name == "torch":
        torch.default_generator.manual_seed(seed)
    elif name == "xla":
        _xla() and _xla().set_rng_state(seed)
    elif (backend := getattr(torch, name)).is_available():
        getattr(backend, "manual_seed_all", backend.manual_seed)(seed)


def is_same(a: Any, b: Any) -> bool:
    """Whether two states of one generator are equal."""
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(is_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else bool(np.array_equal(a, b))


def drop_rnn_dropout_state() -> None:
    """Make cuDNN's RNNs take a new seed for their dropout from torch's generator.

    They keep a random state of their own, which nobody can save, and which they discard whenever
    the state of torch's generator is set. A save and a resume both set it. So that neither changes
    the run, we set it at every place from which a resume might go on.
    """
    if torch.cuda.is_initialized():
        for generator in torch.cuda.default_generators:
            generator.set_state(generator.get_state())


def generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return {**generator.bit_generator.state, **_seeds(generator)}
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    version, words, gauss = generator.getstate()
    return version, np.array(words, dtype=np.uint32), gauss


def _seeds(generator: np.random.Generator) -> dict[str, Any]:
    """What `spawn` draws its children from."""
    if not isinstance(seeds := generator.bit_generator.seed_seq, np.random.SeedSequence):
        return {}
    listed = {
        "entropy": np.asarray(seeds.entropy, object).tolist(),
        "spawn_key": [*seeds.spawn_key],
    }
    return {"seeds": seeds.state | listed}


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
        if "seeds" in state and _seeds(generator):
            generator.bit_generator.seed_seq.__init__(**state["seeds"])  # type: ignore[misc]
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        kind: Any = type(generator.bit_generator)
        generator.bit_generator.state = kind(seed).state
    else:
        generator.seed(seed % 2**32)


def _devices(device: torch.device, alone: bool) -> list[torch.device]:
    """This rank's device, and then the others that it may use."""
    if device.type in ("cpu", "xla"):
        return []
    # A rank may choose another GPU later, or use two. Reading a CUDA generator takes no memory.
    others = range(torch.accelerator.device_count() if alone or device.type == "cuda" else 0)
    return [device, *(torch.device(device.type, i) for i in others if i != (device.index or 0))]


def _xla() -> Any:
    """torch_xla keeps a generator that torch does not know of."""
    return sys.modules.get("torch_xla.core.xla_model")


def capture(device: torch.device, alone: bool) -> dict[str, Any]:
    state: dict[str, Any] = {
        "python": generator_state(random),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    if devices := _devices(device, alone):
        backend = torch.get_device_module(device.type)
        state[device.type] = [backend.get_rng_state(each) for each in devices]
    if xla := _xla():
        state["xla"] = xla.get_rng_state()
    return state


def apply(state: dict[str, Any], device: torch.device, alone: bool) -> None:
    """Set the generators that `state` has, which need not be all."""
    if "python" in state:
        set_generator_state(random, state["python"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])
    if "torch" in state:
        torch.set_rng_state(state["torch"])
    for index, each in enumerate(_devices(device, alone)):
        if index < len(saved := state.get(device.type, [])):
            torch.get_device_module(device.type).set_rng_state(saved[index], each)
    if "xla" in state and (xla := _xla()):
        xla.set_rng_state(state["xla"])


def family_of(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}"
    if isinstance(generator, np.random.Generator):
        return "numpy"
    return "legacy" if isinstance(generator, np.random.RandomState) else "python"


def global_generators() -> list[Any]:
    """As objects, to which a name such as `random.choice` leads."""
    return [torch.default_generator, vars(random)["_inst"], vars(np.random.mtrand)["_rand"]]


def is_global(value: Any) -> bool:
    return any(value is each for each in global_generators())
