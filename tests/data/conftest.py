import gc
import os

import pytest

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")


@pytest.fixture(autouse=True)
def few_objects():
    """A loop that is wrapped in a generator makes the checks look through all of them."""
    gc.freeze()
    yield
    gc.unfreeze()
