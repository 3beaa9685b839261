"""Data movement on tensors: in NumPy when the operands are known, in Relax otherwise."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from tvm import relax, te, tirx

from tvm_ext import relay_ops
from tvm_ext.errors import Error
from tvm_ext.frontend import folding
from tvm_ext.frontend.tensor import Operand, Tensor, known, normalize_axes


def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    shape = tuple(shape)
    if min(shape, default=0) < 0 or math.prod(shape) != x.size:
        raise Error(f"cannot reshape {x} to {list(shape)}")
    if shape == x.shape:
        return x
    if x.array is not None:
        return Tensor(x.array.reshape(shape))
    return Tensor.emit(relax.op.reshape(x.expr, relax.ShapeExpr(shape)))


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """`x` shaped to broadcast with its first dimension at `axis` of a tensor of `rank`."""
    return reshape(x, x.shape + (1,) * (rank - axis - x.rank))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if len(order) != x.rank:
        raise Error(f"{list(order)} is not a permutation of the axes of {x}")
    order = normalize_axes(order, x.rank)
    if order == sorted(order):
        return x
    if x.array is not None:
        return Tensor(x.array.transpose(order))
    return Tensor.emit(relax.op.permute_dims(x.expr, order))


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    if x.array is not None and folding.is_small(shape, x.array):
        return Tensor(np.broadcast_to(x.array, shape))
    return Tensor.emit(relay_ops.broadcast_to(x.expr, shape))


def select(x: Tensor, ranges: Mapping[int, range]) -> Tensor:
    """The elements at `ranges[axis]` along each given axis. The ranges must be in bounds."""
    ranges = {axis: kept for axis, kept in ranges.items() if kept != range(x.shape[axis])}
    shape = [len(ranges.get(axis, range(size))) for axis, size in enumerate(x.shape)]
    if not ranges:
        return x
    if 0 in shape:
        return Tensor(np.empty(shape, x.dtype))
    if x.array is not None:
        array = x.array
        for axis, kept in ranges.items():
            array = array.take(np.arange(kept.start, kept.stop, kept.step), axis)
        return Tensor(array)
    axes = sorted(ranges)
    steps = [ranges[axis].step if len(ranges[axis]) > 1 else 1 for axis in axes]
    starts = [ranges[axis].start for axis in axes]
    stops = [ranges[axis][-1] + (1 if s > 0 else -1) for axis, s in zip(axes, steps, strict=True)]
    # To Relax, as to Python, -1 is the last element and not the one before the first.
    stops = [-x.shape[a] - 1 if stop < 0 else stop for a, stop in zip(axes, stops, strict=True)]
    return Tensor.emit(relax.op.strided_slice(x.expr, axes, starts, stops, steps))


def flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    return select(x, {axis: range(x.shape[axis])[::-1] for axis in axes})


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    axis = parts[0].axis(axis)
    if len({(x.dtype, x.rank, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
        raise Error(f"cannot join {list(parts)} along axis {axis}")
    if arrays := known(*parts):
        return Tensor(np.concatenate(arrays, axis))
    parts = [part for part in parts if part.size]
    if len(parts) == 1:
        return parts[0]
    return Tensor.emit(relax.op.concat([part.expr for part in parts], axis))


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Gathers along `axis`. Indices that arrive at run time are checked by the pipeline."""
    extent = x.shape[axis]
    shape = x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
    if indices.array is not None:
        outside = indices.array[(indices.array < -extent) | (indices.array >= extent)]
        if outside.size:
            raise Error(f"index {outside[0]} is out of range for axis {axis} of {x}")
        if x.array is not None and folding.is_small(shape, x.array, indices.array):
            return Tensor(x.array.take(indices.array, axis))
    elif extent == 0:
        raise Error(f"no index is in range for axis {axis} of {x}")
    return Tensor.emit(relax.op.take(x.expr, indices.expr, axis))


def pad(x: Tensor, widths: Sequence[tuple[int, int]], fill: Operand) -> Tensor:
    """Adds `fill` before and after each axis. A negative width removes elements."""
    pairs = list(zip(x.shape, widths, strict=True))
    shape = tuple(before + size + after for size, (before, after) in pairs)
    if min(shape, default=0) < 0:
        raise Error(f"the pads {list(widths)} remove more than {x} holds")
    value = reshape(x.like(fill), ())
    if value.dtype != x.dtype:
        raise Error(f"cannot pad {x} with {value}")
    x = crop(x, widths)
    if x.size == 0:
        return broadcast(value, shape)
    if x.shape == shape:
        return x
    inner = [
        slice(max(before, 0), max(before, 0) + size)
        for size, (before, _) in zip(x.shape, widths, strict=True)
    ]
    if (arrays := known(x, value)) and folding.is_small(shape, *arrays):
        padded = np.full(shape, arrays[1], x.dtype)
        padded[tuple(inner)] = arrays[0]
        return Tensor(padded)

    def pad(source: te.Tensor, outside: te.Tensor) -> te.Tensor:
        def element(*index: tirx.Var) -> object:
            tests = [i >= part.start for i, part in zip(index, inner, strict=True) if part.start]
            ends = zip(index, inner, shape, strict=True)
            tests += [i < part.stop for i, part, size in ends if part.stop < size]
            shifted = tuple(i - part.start for i, part in zip(index, inner, strict=True))
            return tirx.if_then_else(tirx.all(*tests), source[shifted], outside[()])

        return te.compute(int64s(shape), element, name="pad")

    return Tensor.compute(pad, x, value)


def crop(x: Tensor, widths: Sequence[tuple[int, int]]) -> Tensor:
    """Applies the negative ones of the padding `widths`."""
    kept = {
        axis: range(max(-before, 0), x.shape[axis] + min(after, 0))
        for axis, (before, after) in enumerate(widths)
    }
    return select(x, kept)


def int64s(sizes: Sequence[int]) -> list[tirx.IntImm]:
    """Extents for a TE compute. Plain integers would give it 32-bit indices, unlike Relax's."""
    return [tirx.IntImm("int64", size) for size in sizes]
