"""Checksums of tensors. The arithmetic for accelerators runs on the CPU here."""

import pytest
import torch
import xxhash

from runmgr.tensors import checksum, tensorfile
from runmgr.tensors.checksum import checksums
from tests.support import memory_growth


@pytest.fixture(params=["host", "device"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(checksum, "_PIECE", 1000)
    monkeypatch.setattr(checksum, "_WORTH_A_THREAD", 500)
    if request.param == "device":
        monkeypatch.setattr(checksum, "_HASHED_ON_HOST", ())


def noise(*shape, dtype=torch.float32):
    count = torch.Size(shape).numel() * dtype.itemsize
    limit = 2 if dtype is torch.bool else 256
    raw = torch.randint(limit, (count,), generator=torch.Generator().manual_seed(0))
    return raw.to(torch.uint8).view(dtype).view(shape)


def test_on_the_host_it_is_the_hash_of_the_stored_bytes(monkeypatch):
    monkeypatch.setattr(checksum, "_PIECE", 1000)
    tensors = [noise(600, 600), noise(3), noise(40, 300).T, torch.empty(0, 3), torch.tensor(1.0)]
    tensors.append(torch.randn(600, 600, dtype=torch.complex64).conj())
    assert checksums(tensors) == [xxhash.xxh3_128_digest(tensorfile.as_bytes(t)) for t in tensors]
    assert checksums([]) == []


def test_on_a_device_it_is_the_sums_that_python_computes():
    words = noise(checksum._ROW + 5, dtype=torch.int32)
    sums = b"".join(
        (sum(w * k for w, k in zip(row.tolist(), keys, strict=False)) % 2**64).to_bytes(8, "little")
        for row in words.split(checksum._ROW)
        for keys in checksum._keys().tolist()
    )
    assert checksum._on_device([words]) == [xxhash.xxh3_128_digest(sums, seed=words.nbytes)]


@pytest.mark.parametrize("dtype", [*tensorfile.DTYPE_NAMES, torch.complex128], ids=str)
def test_strides_and_alignment_do_not_count(either_way, dtype):
    whole = noise(7, 3, 401, dtype=dtype)
    views = [whole.permute(2, 0, 1), whole[1:], whole[..., ::2], whole[0, 0, 1:2], whole[1, 1, 1]]
    views += [whole[:1, 1, 1], whole[0, 0, 1:5], whole[0, :1].expand(5, -1), whole[:0]]
    copies = [view.clone(memory_format=torch.contiguous_format) for view in views]
    assert checksums(views) == checksums(copies) == [checksums([view])[0] for view in views]
    assert len(set(checksums(views[:3]))) == 3


def test_every_flipped_bit_shows(either_way):
    original = noise(1003, dtype=torch.uint8)
    variants = [original]
    for at in (*range(8), 500, *range(996, 1003)):
        for bit in range(8):
            variants.append(original.clone())
            variants[-1][at] ^= 1 << bit
    assert len(set(checksums(variants))) == len(variants)


def test_swapped_rows_cancelling_changes_and_added_zeros_show(either_way):
    weights = torch.arange(1000.0).view(4, 250)  # Each row is one piece.
    moved, negated = weights.clone(), weights.clone()
    moved.view(torch.int32)[0, 1:3] += torch.tensor([1, -1], dtype=torch.int32)
    negated[0, 1:3] *= -1
    variants = [weights, weights[[1, 0, 2, 3]], weights.flip(1), moved, negated, -weights]
    variants += [torch.zeros(count, dtype=torch.uint8) for count in range(6)]
    assert len(set(checksums(variants))) == len(variants)


@pytest.mark.parametrize("compute", [checksum._on_host, checksum._on_device])
def test_a_large_tensor_is_never_copied_whole(compute, monkeypatch):
    monkeypatch.setattr(checksum, "_PIECE", 1 << 20)
    large = torch.ones(1, 4096).expand(6144, -1)[None]
    assert memory_growth(compute, [large]) < large.nbytes / 2
