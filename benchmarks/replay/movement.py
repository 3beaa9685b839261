"""Operators that move elements without changing them."""

from itertools import accumulate, pairwise
from math import prod

import numpy as np

from benchmarks.replay.library import Array
from benchmarks.replay.node import Node, Operator


def _index_axis(x: Array, axis: int, index: slice | int | Array) -> Array:
    return x[(*[slice(None)] * (axis % x.ndim), index)]


def _reshape(node: Node) -> Array:
    x, shape = node[0], node.setting(1, "shape")
    if not node.attribute("allowzero"):
        shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    return x.reshape(shape)


def _flatten(node: Node) -> Array:
    return node[0].reshape(prod(node[0].shape[: node.attribute("axis", 1)]), -1)


def _squeeze(node: Node) -> Array:
    axes = node.setting(1, "axes")
    return node[0].squeeze(tuple(axes)) if axes else node[0].squeeze()


def _unsqueeze(node: Node) -> Array:
    axes, shape = node.setting(1, "axes"), list(node[0].shape)
    for axis in sorted(axis % (len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return node[0].reshape(shape)


def _transpose(node: Node) -> Array:
    return node.library.permute(node[0], node.attribute("perm", range(node[0].ndim)[::-1]))


def _expand(node: Node) -> Array:
    shape = np.broadcast_shapes(tuple(node[0].shape), node.setting(1, "shape"))
    return node.numpy.broadcast_to(node[0], shape)


def _slice(node: Node) -> Array:
    x, starts, ends = node[0], node.setting(1, "starts"), node.setting(2, "ends")
    axes = node.setting(3, "axes", range(len(starts)))
    steps = node.setting(4, "steps", [1] * len(starts))
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        taken = range(x.shape[axis])[start:end:step]
        if step < 0:  # PyTorch has no negative steps.
            taken = taken[::-1]
        x = _index_axis(x, axis, slice(taken.start, taken.stop, taken.step))
        if step < 0:
            x = node.numpy.flip(x, (axis,))
    return x


def _split(node: Node) -> list[Array]:
    x, axis = node[0], node.attribute("axis", 0)
    equal_parts = [-(-x.shape[axis] // node.output_count)] * node.output_count
    bounds = accumulate(node.setting(1, "split", equal_parts), initial=0)
    return [_index_axis(x, axis, slice(start, stop)) for start, stop in pairwise(bounds)]


def _gather(node: Node) -> Array:
    known = node.known(1)
    is_scalar = known is not None and known.ndim == 0
    index = node.setting(1, "indices") if is_scalar else node[1]
    return _index_axis(node[0], node.attribute("axis", 0), index)


def _gather_elements(node: Node) -> Array:
    x, indices, axis = node[0], node[1], node.attribute("axis", 0)
    wrapped = node.numpy.where(indices < 0, indices + x.shape[axis], indices)
    return node.library.take_along(x, wrapped, axis)


def _pad(node: Node) -> Array:
    x, pads = node[0], node.setting(1, "pads")
    axes = node.setting(3, "axes", range(x.ndim))
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        x = _index_axis(x, axis, slice(max(-before, 0), x.shape[axis] + min(after, 0)))
        widths[axis] = max(before, 0), max(after, 0)
    value = np.asarray(node.setting(2, "value", 0)).item()
    return node.library.pad(x, widths, node.attribute("mode", "constant"), value)


def _depth_to_space(node: Node) -> Array:
    x, block = node[0], node.attribute("blocksize")
    batch, _, height, width = x.shape
    if node.attribute("mode", "DCR") == "DCR":
        shape, order = (batch, block, block, -1, height, width), (0, 3, 4, 1, 5, 2)
    else:
        shape, order = (batch, -1, block, block, height, width), (0, 1, 4, 2, 5, 3)
    moved = node.library.permute(x.reshape(shape), order)
    return moved.reshape(batch, -1, height * block, width * block)


def _space_to_depth(node: Node) -> Array:
    x, block = node[0], node.attribute("blocksize")
    batch, channels, height, width = x.shape
    blocks = x.reshape(batch, channels, height // block, block, width // block, block)
    order = (0, 3, 5, 1, 2, 4) if node.attribute("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    moved = node.library.permute(blocks, order)
    return moved.reshape(batch, -1, height // block, width // block)


def _shape(node: Node) -> np.ndarray:
    return np.array(node[0].shape[node.attribute("start") : node.attribute("end")], np.int64)


def _triangle(node: Node) -> Array:
    keep = node.numpy.triu if node.attribute("upper", 1) else node.numpy.tril
    return keep(node[0], node.setting(1, "k", 0))


OPERATORS: dict[str, Operator] = {
    "Concat": lambda node: node.numpy.concatenate(node.operands, node.attribute("axis")),
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Identity": lambda node: node[0],
    "Pad": _pad,
    "Reshape": _reshape,
    "Shape": _shape,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda node: node.numpy.tile(node[0], node.setting(1, "repeats")),
    "Transpose": _transpose,
    "Trilu": _triangle,
    "Unsqueeze": _unsqueeze,
}
