"""Operators that move elements by a pattern fixed at import."""

import itertools

import numpy as np

from tvm_ext.errors import Error
from tvm_ext.frontend import movement
from tvm_ext.frontend.converters.ordering import positions
from tvm_ext.frontend.converters.registry import Node, converts
from tvm_ext.frontend.tensor import Tensor, binary, normalize_axes, where


@converts("Transpose")
def transpose(node: Node) -> Tensor:
    return movement.transpose(node[0], node.get("perm", range(node[0].rank)[::-1]))


@converts("Concat")
def concat(node: Node) -> Tensor:
    return movement.concat(node.operands, node.get("axis", 1))


@converts("Slice", constant=(1, 2, 3, 4))
def strided_slice(node: Node) -> Tensor:
    x, starts, ends = node[0], node.numbers(1, "starts"), node.numbers(2, "ends")
    axes = normalize_axes(node.numbers(3, "axes", range(len(starts))), x.rank)
    steps = node.numbers(4, default=[1] * len(starts))
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise Error("starts, ends, axes and steps differ in length")
    if 0 in steps:
        raise Error("a step is 0")
    bounds = zip(axes, starts, ends, steps, strict=True)
    return movement.select(x, {axis: _clamped(x.shape[axis], *rest) for axis, *rest in bounds})


def _clamped(size: int, start: int, end: int, step: int) -> range:
    # Unlike Python, ONNX moves a backward slice's start up to the first element.
    return range(size)[max(start, -size) : end : step]


@converts("Split", constant=(1,))
def split(node: Node) -> list[Tensor]:
    x, count = node[0], len(node.operation.outputs)
    axis = x.axis(node.get("axis", 0))
    extent = x.shape[axis]
    sizes = node.numbers(1, "split")
    if not sizes:
        chunk = -(-extent // count)
        sizes = [max(0, min(chunk, extent - part * chunk)) for part in range(count)]
    if len(sizes) != count or sum(sizes) != extent or min(sizes) < 0:
        raise Error(f"cannot split axis {axis} of {x} into {count} parts of sizes {sizes}")
    edges = itertools.pairwise([0, *itertools.accumulate(map(int, sizes))])
    return [movement.select(x, {axis: range(start, end)}) for start, end in edges]


@converts("Tile", constant=(1, 2))
def tile(node: Node) -> Tensor:
    x, repeats = node[0], [int(count) for count in node.numbers(1)]
    if node.opset < 6:
        axis = x.axis(int(node.constant(2).item()))
        repeats = [repeats[0] if other == axis else 1 for other in range(x.rank)]
    if len(repeats) != x.rank or min(repeats, default=0) < 0:
        raise Error(f"cannot tile {x} by {repeats}")
    source: list[int] = []
    copies: list[int] = []
    for count, size in zip(repeats, x.shape, strict=True):
        # The copies need an axis of their own, unless either they or the data have size 1.
        source += [size] if 1 in (count, size) else [1, size]
        copies += [count * size] if 1 in (count, size) else [count, size]
    tiled = movement.broadcast(movement.reshape(x, source), copies)
    return movement.reshape(tiled, [n * size for n, size in zip(repeats, x.shape, strict=True)])


@converts("Pad", constant=(1, 3))
def pad(node: Node) -> Tensor:
    x, pads = node[0], node.numbers(1, "paddings" if node.opset < 2 else "pads")
    axes = normalize_axes(node.numbers(3, default=range(x.rank)), x.rank)
    if len(pads) != 2 * len(axes):
        raise Error(f"{len(axes)} axes need {2 * len(axes)} pads, got {len(pads)}")
    given = {axis: (pads[i], pads[i + len(axes)]) for i, axis in enumerate(axes)}
    widths = [given.get(axis, (0, 0)) for axis in range(x.rank)]
    mode = node.choice("mode", "constant", "reflect", "edge", "wrap")
    if mode == "constant":
        fill = node.optional(2)
        return movement.pad(x, widths, fill if fill and fill.size else node.get("value", 0))
    x = movement.crop(x, widths)
    for axis, (before, after) in enumerate(widths):
        if before > 0 or after > 0:
            added = (max(before, 0), max(after, 0))
            sources = np.pad(np.arange(x.shape[axis]), added, mode)  # type: ignore[call-overload]
            x = movement.take(x, Tensor(sources), axis)
    return x


@converts("Trilu")
def triangle(node: Node) -> Tensor:
    x, offset = node[0], node.optional(1)
    diagonal = positions(x, x.axis(-1)) - positions(x, x.axis(-2))
    comparison = "greater_equal" if node.get("upper", 1) else "less_equal"
    return where(binary(comparison, diagonal, movement.reshape(offset, ()) if offset else 0), x, 0)


@converts("DepthToSpace")
def depth_to_space(node: Node) -> Tensor:
    x, block = node[0], node.attributes["blocksize"]
    batch, channels, height, width = x.shape
    depth = channels // block**2
    if node.choice("mode", "DCR", "CRD") == "DCR":
        parts, order = (block, block, depth), (0, 3, 4, 1, 5, 2)
    else:
        parts, order = (depth, block, block), (0, 1, 4, 2, 5, 3)
    x = movement.transpose(movement.reshape(x, (batch, *parts, height, width)), order)
    return movement.reshape(x, (batch, depth, height * block, width * block))


@converts("SpaceToDepth")
def space_to_depth(node: Node) -> Tensor:
    x, block = node[0], node.attributes["blocksize"]
    batch, channels, height, width = x.shape
    rows, columns = height // block, width // block
    depth_first = node.choice("mode", "DCR", "CRD") == "DCR"
    x = movement.reshape(x, (batch, channels, rows, block, columns, block))
    x = movement.transpose(x, (0, 3, 5, 1, 2, 4) if depth_first else (0, 1, 3, 5, 2, 4))
    return movement.reshape(x, (batch, channels * block**2, rows, columns))
