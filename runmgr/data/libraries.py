"""What we know of tqdm, Accelerate, `datasets` and webdataset. None of them is imported here."""

import random
from collections.abc import Iterable
from typing import Any

from runmgr.compat import is_instance
from runmgr.objects.loaders.components import attributes


def is_bar(value: Any) -> bool:
    return is_instance(value, "tqdm.std", "tqdm") and attributes(value).get("iterable") is not None


def is_prepared(value: Any) -> bool:
    """Whether it is a loader from `accelerator.prepare`."""
    return is_instance(value, "accelerate.data_loader", "DataLoaderAdapter")


def only_passes_on(value: Any) -> bool:
    """Whether it is a prepared loader that yields the very batches of the plain one inside."""
    return (
        is_instance(value, "accelerate.data_loader", "DataLoaderShard") and not value.skip_batches
    )


def is_hugging_face(value: Any) -> bool:
    """Whether it is a Hugging Face stream, which starts every pass from its last loaded state."""
    return is_instance(value, "datasets.iterable_dataset", "IterableDataset")


def given_state(stream: Any) -> Any:
    return attributes(stream).get("_starting_state_dict")


def has_shuffle_buffer(found: Iterable[Any]) -> bool:
    """Whether a Hugging Face stream has a shuffle buffer, whose content its state leaves out."""
    return any(
        is_instance(x, "datasets.iterable_dataset", "BufferShuffledExamplesIterable") for x in found
    )


def counts_epochs(value: Any) -> bool:
    """Whether it is a stage of a webdataset whose only state is its count of passes."""
    return is_instance(value, "webdataset.filters", "detshuffle") or is_instance(
        value, "webdataset.shardlists", "ResampledShards"
    )


class _GlobalRandom:
    """Python's global generator, in a form that can be sent to a worker."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(random, name)


class _DrawnSeed:
    """An object, as a checkpoint may have to make it again."""

    def __call__(self) -> int:
        return random.getrandbits(31)


def replace_clock_seeds(found: Iterable[Any]) -> None:
    """Make an unseeded webdataset use Python's global generator, as it would use the clock."""
    for stage in found:
        if is_instance(stage, "webdataset.filters", "FilterFunction"):
            is_shuffle = getattr(stage.f, "__name__", "") == "_shuffle" and len(stage.args) < 3
            if is_shuffle and stage.kw.get("rng") is None and stage.kw.get("seed") is None:
                stage.kw["rng"] = _GlobalRandom()
        elif (
            is_instance(stage, "webdataset.shardlists", "ResampledShards")
            and not stage.deterministic
        ):
            stage.deterministic, stage.worker_seed = True, _DrawnSeed()
