"""A tensor's data: its values and its gradient. Reading them, and writing them in place."""

import dataclasses
from typing import Any

import torch

from runmgr.tensors import layouts, sharded


@dataclasses.dataclass(eq=False)
class Leaf:
    """A tensor's data."""

    data: Any
    is_parameter: bool
    requires_grad: bool
    grad: Any


def leaf_of(tensor: torch.Tensor) -> Leaf:
    is_parameter, is_leaf = isinstance(tensor, torch.nn.Parameter), tensor.is_leaf
    grad = tensor.grad if is_leaf else None
    return Leaf(tensor.detach(), is_parameter, tensor.requires_grad and is_leaf, grad)


def follow(tensor: Any, shape: torch.Size, dtype: torch.dtype, layout: layouts.Layout) -> bool:
    """Give it new memory, if it needs that. Whoever holds the tensor sees the change."""
    if torch.nn.parameter.is_lazy(tensor):
        tensor.materialize(shape, dtype=dtype)
    is_alike = (tensor.shape, tensor.dtype) == (shape, dtype)
    # One with gaps is a view of something else, and must stay one.
    is_alike = is_alike and (layouts.of(tensor) == layout or not layouts.is_dense(tensor))
    if is_alike or sharded.is_sharded(tensor):
        return False
    tensor.grad = None
    tensor.data = layouts.empty(tensor, shape, dtype, layout)
    return True


def set_grad(tensor: torch.Tensor, grad: Any) -> None:
    grad = sharded.fit(grad, tensor)
    if (
        grad is not None
        and tensor.grad is not None
        and tensor.grad.shape == grad.shape
        and not (grad.is_sparse or tensor.grad.is_sparse)
    ):
        # In place, as it may be a view of a DDP bucket.
        tensor.grad.detach().copy_(grad)
    else:
        tensor.grad = None if grad is None else grad.to(tensor.device, tensor.dtype, copy=True)


def set_leaf(tensor: torch.Tensor, leaf: Leaf) -> None:
    data = sharded.fit(leaf.data, tensor)
    with torch.inference_mode(tensor.is_inference()):
        if tensor.is_sparse:
            tensor.data = data
        elif tensor.layout is not torch.strided:
            with torch.no_grad():
                tensor.resize_as_sparse_(data).copy_(data)
        else:
            follow(tensor, data.shape, data.dtype, layouts.of(data))
            layouts.copy(tensor.detach(), data)
    if tensor.is_leaf and not tensor.is_inference():
        tensor.requires_grad = leaf.requires_grad
        set_grad(tensor, leaf.grad)
