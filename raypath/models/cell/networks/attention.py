"""Unscaled attention that holds one block of its position-by-position matrix at a time, forward and backward.

PyTorch's fused kernels cannot sum over the axis that the softmax did not normalise, and on a CPU they fall back to the
whole matrix when values are wider than keys. Both passes are registered as operators, so that torch.compile neither
unrolls their loops nor keeps the blocks.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor

_BLOCK_ROWS = 512
_BLOCK_ELEMENTS = 2**24


@torch.library.custom_op("raypath::attend", mutates_args=())
def attend(queries: Tensor, keys: Tensor, values: Tensor, *, transposed: bool) -> Tensor:
    """Returns S·values, or Sᵀ·values if `transposed`, where S is the softmax along each row of queries·keysᵀ.

    Every tensor is (batch, positions, width). S and the sum over blocks have at least single precision.
    """
    queries, keys = _at_least_float32(queries), _at_least_float32(keys)
    result = queries.new_zeros(values.shape)
    with torch.autocast(values.device.type, enabled=False):
        for samples, rows, weights in _blocks(queries, keys):
            _add_product(result[samples], weights, rows, values[samples], transposed=transposed)
    return result.to(values.dtype)


@torch.library.custom_op("raypath::attend_backward", mutates_args=())
def _gradients(
    d_result: Tensor, queries: Tensor, keys: Tensor, values: Tensor, *, transposed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `attend`'s queries, keys and values, computing each block of S again."""
    queries, keys = _at_least_float32(queries), _at_least_float32(keys)
    d_queries, d_keys, d_values = (queries.new_zeros(tensor.shape) for tensor in (queries, keys, values))
    along_rows, along_columns = (values, d_result) if transposed else (d_result, values)
    with torch.autocast(values.device.type, enabled=False):
        for samples, rows, weights in _blocks(queries, keys):
            _add_product(d_values[samples], weights, rows, d_result[samples], transposed=not transposed)
            d_scores = _at_least_float32(along_rows[samples, rows] @ along_columns[samples].mT).mul_(weights)
            d_scores.addcmul_(weights, d_scores.sum(2, keepdim=True), value=-1)
            d_queries[samples, rows] = d_scores @ keys[samples]
            d_keys[samples] += d_scores.mT @ queries[samples, rows]
    return d_queries.to(values.dtype), d_keys.to(values.dtype), d_values.to(values.dtype)


def _blocks(queries: Tensor, keys: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yields S in blocks of whole rows for a few samples, each after its slices of samples and of rows."""
    batch, positions, _ = queries.shape
    samples_per_block = max(1, _BLOCK_ELEMENTS // (min(_BLOCK_ROWS, positions) * positions))
    for sample, row in product(range(0, batch, samples_per_block), range(0, positions, _BLOCK_ROWS)):
        samples, rows = slice(sample, sample + samples_per_block), slice(row, row + _BLOCK_ROWS)
        yield samples, rows, (queries[samples, rows] @ keys[samples].mT).softmax(2)


def _add_product(total: Tensor, weights: Tensor, rows: slice, values: Tensor, *, transposed: bool) -> None:
    """Adds one block's part of S·values, or of Sᵀ·values, to `total` in place."""
    if transposed:
        total += weights.to(values.dtype).mT @ values[:, rows]
    else:
        total[:, rows] = weights.to(values.dtype) @ values


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], keyword_only_inputs: dict[str, bool], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)
    ctx.options = keyword_only_inputs


def _backward(ctx: Any, d_result: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _gradients(d_result, *ctx.saved_tensors, **ctx.options)


attend.register_autograd(_backward, setup_context=_save_inputs)
# torch.compile takes the shapes of the operators' results from these.
attend.register_fake(lambda queries, keys, values, **_: values.new_empty(values.shape))
_gradients.register_fake(lambda d_result, *inputs, **_: tuple(d_result.new_empty(tensor.shape) for tensor in inputs))
