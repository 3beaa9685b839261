"""Pooling of any rank, as reductions over windows."""

import functools
import math

import numpy as np

from tvm_ext.errors import Error
from tvm_ext.frontend import folding, movement
from tvm_ext.frontend.converters.ordering import matches
from tvm_ext.frontend.converters.registry import Node, converts
from tvm_ext.frontend.converters.windows import Windows
from tvm_ext.frontend.tensor import Tensor, binary, reduce, unary, where

_NO_INDEX = np.iinfo(np.int64).max


@converts("MaxPool")
def max_pool(node: Node) -> list[Tensor]:
    x, windows = node[0], Windows.of(node, node.attributes["kernel_shape"])
    gathered = windows.gather(x, folding.lowest(x.dtype))
    result = reduce("max", gathered, windows.kernel_axes, keepdims=False)
    if not node.wants(1):
        return [result]
    plane = math.prod(windows.sizes)
    offsets = Tensor(np.arange(plane, dtype=np.int64).reshape(1, 1, *windows.sizes))
    found = matches(gathered, movement.along(result, 0, gathered.rank))
    candidates = where(found, windows.gather(offsets, _NO_INDEX), _NO_INDEX)
    index = reduce("min", candidates, windows.kernel_axes, keepdims=False)
    if node.get("storage_order"):
        index = _column_major(index, windows.sizes)
    planes = Tensor(np.arange(math.prod(x.shape[:2]), dtype=np.int64).reshape(x.shape[:2]) * plane)
    return [result, index + movement.along(planes, 0, x.rank)]


def _column_major(offset: Tensor, sizes: tuple[int, ...]) -> Tensor:
    terms = (
        binary("mod", offset / math.prod(sizes[axis + 1 :]), size) * math.prod(sizes[:axis])
        for axis, size in enumerate(sizes)
    )
    return functools.reduce(Tensor.__add__, terms)


@converts("AveragePool")
def average_pool(node: Node) -> Tensor:
    x, windows = node[0].widened(), Windows.of(node, node.attributes["kernel_shape"])
    divisor = np.ones((), np.int64)
    for axis, (before, after) in enumerate(windows.pads):
        starts = np.arange(windows.counts[axis]) * windows.strides[axis] - before
        taps = starts[:, None] + np.arange(windows.kernel[axis]) * windows.dilations[axis]
        # What `ceil_mode` adds beyond the pads never counts, as in PyTorch. Dilated windows have
        # no such precedent, and ONNX's own tests count it where onnxruntime does not.
        overhangs = (taps >= windows.sizes[axis] + after).any()
        if node.get("count_include_pad") and overhangs and windows.dilations[axis] > 1:
            raise Error("count_include_pad is ambiguous with both dilations and ceil_mode")
        low, high = (-before, after) if node.get("count_include_pad") else (0, 0)
        counted = ((taps >= low) & (taps < windows.sizes[axis] + high)).sum(axis=1)
        divisor = np.multiply.outer(divisor, counted[:1] if len(set(counted)) == 1 else counted)
    return (windows.reduce("sum", x, 0) / x.like(divisor)).cast(node[0].dtype)


@converts("LpPool", "GlobalLpPool")
def lp_pool(node: Node) -> Tensor:
    x, order = node[0].widened(), node.get("p", 2)
    powers = binary("pow", unary("abs", x), order)
    if node.op_type == "LpPool":
        total = Windows.of(node, node.attributes["kernel_shape"]).reduce("sum", powers, 0)
    else:
        total = reduce("sum", powers, range(2, x.rank))
    return binary("pow", total, 1 / order).cast(node[0].dtype)


@converts("GlobalAveragePool")
def global_average_pool(node: Node) -> Tensor:
    return reduce("mean", node[0].widened(), range(2, node[0].rank)).cast(node[0].dtype)


@converts("GlobalMaxPool")
def global_max_pool(node: Node) -> Tensor:
    return reduce("max", node[0], range(2, node[0].rank))
