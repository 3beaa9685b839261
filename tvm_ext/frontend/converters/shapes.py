"""Operators that make constants, or that change a shape and leave the data in place."""

import math

import numpy as np
from tvm import te

from tvm_ext.errors import Error
from tvm_ext.frontend import dtypes, folding, movement
from tvm_ext.frontend.converters.registry import Node, converts
from tvm_ext.frontend.tensor import Tensor, binary, normalize_axes


@converts("Constant")
def constant(node: Node) -> Tensor:
    if len(node.attributes) != 1:
        raise Error("it must have exactly one value")
    ((form, value),) = node.attributes.items()
    if form in ("value", "sparse_value"):
        return Tensor(value)
    if form.startswith("value_string"):
        raise Error("unsupported element type string")
    return Tensor(np.array(value, np.float32 if form.startswith("value_float") else np.int64))


@converts("Shape", type_only=(0,))
def shape_of(node: Node) -> Tensor:
    return Tensor(np.array(node[0].shape[node.get("start", 0) : node.get("end")], np.int64))


@converts("Size", type_only=(0,))
def size_of(node: Node) -> Tensor:
    return Tensor(np.array(node[0].size, np.int64))


@converts("ConstantOfShape", constant=(0,))
def constant_of_shape(node: Node) -> Tensor:
    shape = node.numbers(0)
    if min(shape, default=0) < 0:
        raise Error(f"the shape {shape} has a negative size")
    value = node.get("value", np.zeros(1, np.float32))
    return movement.broadcast(Tensor(value.reshape(())), shape)


def _count_to(count: int) -> Tensor:
    if folding.is_small((count,)):
        return Tensor(np.arange(count, dtype=np.int64))

    def count_up() -> te.Tensor:
        return te.compute(movement.int64s([count]), lambda i: i.astype("int64"), name="count_up")

    return Tensor.compute(count_up)


@converts("Range", constant=(0, 1, 2))
def sequence(node: Node) -> Tensor:
    start, limit, delta = (node.constant(position).item() for position in range(3))
    if delta == 0:
        raise Error("delta is 0")
    if node[0].is_float:
        count, exact = math.ceil((limit - start) / delta), "float64"
    else:
        count, exact = -((start - limit) // delta), "int64"
    return (_count_to(max(count, 0)).cast(exact) * delta + start).cast(node[0].dtype)


@converts("EyeLike", type_only=(0,))
def eye_like(node: Node) -> Tensor:
    rows, columns = node[0].shape
    dtype = dtypes.from_onnx(node.get("dtype")) if node.get("dtype") else node[0].dtype
    diagonal = movement.along(_count_to(rows), 0, 2) + node.get("k", 0)
    return binary("equal", diagonal, _count_to(columns)).cast(dtype)


@converts("Reshape", constant=(1,))
def reshape(node: Node) -> Tensor:
    x, requested = node[0], node.numbers(1, "shape")
    shape = list(requested)
    if not node.get("allowzero"):
        if 0 in shape[x.rank :]:
            raise Error(f"cannot reshape {x} to {requested}")
        shape = [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    if shape.count(-1) == 1:
        rest = -math.prod(shape)
        if rest <= 0 or x.size % rest:
            raise Error(f"cannot reshape {x} to {requested}")
        shape[shape.index(-1)] = x.size // rest
    return movement.reshape(x, shape)


@converts("Flatten")
def flatten(node: Node) -> Tensor:
    x, axis = node[0], node.get("axis", 1)
    axis = axis if axis == x.rank else x.axis(axis)
    return movement.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@converts("Squeeze", constant=(1,))
def squeeze(node: Node) -> Tensor:
    x = node[0]
    # An empty list squeezes every unit axis, as in onnxruntime.
    axes = node.numbers(1, "axes") or [axis for axis, size in enumerate(x.shape) if size == 1]
    axes = {x.axis(axis) for axis in axes}
    if any(x.shape[axis] != 1 for axis in axes):
        raise Error(f"axes {sorted(axes)} of {x} are not all of size 1")
    return movement.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@converts("Unsqueeze", constant=(1,))
def unsqueeze(node: Node) -> Tensor:
    x, axes = node[0], node.numbers(1, "axes")
    shape = list(x.shape)
    for axis in sorted(normalize_axes(axes, x.rank + len(axes))):
        shape.insert(axis, 1)
    return movement.reshape(x, shape)
