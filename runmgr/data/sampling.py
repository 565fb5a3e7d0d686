"""Picking a few values out of a tensor of any dtype, on its own device."""

import torch


def taken(tensor: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """`tensor.take`, which itself refuses float8, fp4 and the wider unsigned types."""
    indices = indices.to(tensor.device)
    if tensor.is_complex():
        return tensor.take(indices)
    as_integers = tensor.detach().resolve_neg().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return as_integers.take(indices).view(tensor.dtype)
