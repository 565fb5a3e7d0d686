import pytest
import torch

from runmgr.data.digests import _sample
from runmgr.resume.checks.samples import of_tensor


@pytest.mark.parametrize(
    "dtype", [torch.uint16, torch.uint32, torch.float8_e4m3fn, torch.bool, torch.complex64]
)
def test_a_large_tensor_of_any_dtype_is_told_from_another(dtype):
    zeros, ones = (torch.full((600, 1000), value).to(dtype).t() for value in (0.0, 1.0))
    assert of_tensor(zeros) == of_tensor(zeros.contiguous()) != of_tensor(ones)
    assert _sample(ones).all() and not _sample(zeros).any()


def test_a_tensor_whose_memory_was_freed_is_not_read():
    freed = [torch.rand(100_000) for _ in range(2)]
    for each in freed:
        each.untyped_storage().resize_(0)
    assert of_tensor(freed[0]) == of_tensor(freed[1])
