"""Matrix products and convolutions of 8-bit integers, with exact sums."""

import math
from collections.abc import Callable
from functools import partial

from tvm_ext.errors import Error
from tvm_ext.frontend import movement
from tvm_ext.frontend.converters.convolution import convolve
from tvm_ext.frontend.converters.linear import matmul
from tvm_ext.frontend.converters.registry import Node, converts
from tvm_ext.frontend.converters.saturation import saturate
from tvm_ext.frontend.converters.windows import Windows
from tvm_ext.frontend.sizes import same
from tvm_ext.frontend.tensor import Tensor, unary

Align = Callable[[Tensor, Tensor], Tensor]
"""Shapes a scale or zero point to broadcast against the operand that it belongs to."""


def _whole(parameter: Tensor, x: Tensor) -> Tensor:
    if parameter.size != 1:
        raise Error(f"{x} takes one scale and zero point, got {parameter}")
    return movement.reshape(parameter, ())


def _along(axis: int, parameter: Tensor, x: Tensor) -> Tensor:
    if parameter.size == 1:
        return _whole(parameter, x)
    if parameter.rank == 1 and x.rank > 1 and same(parameter.size, x.shape[axis]):
        return movement.along(parameter, x.axis(axis), x.rank)
    # A batch of matrices may have a parameter for each row or column of each matrix.
    if axis < 0 and parameter.rank > 1 and parameter.shape[-3 - axis] == 1:
        return parameter
    raise Error(f"the scale or zero point {parameter} does not fit {x}")


_BY_ROW, _BY_COLUMN, _BY_FILTER = (partial(_along, axis) for axis in (-2, -1, 0))


def _centred(x: Tensor, zero: Tensor | None, align: Align) -> Tensor:
    if x.dtype not in ("int8", "uint8"):
        raise Error(f"unsupported element type {x.dtype}")
    wide = x.cast("int32")
    return wide if zero is None else wide - align(zero, x).cast("int32")


def _requantized(total: Tensor, scale: Tensor, node: Node) -> Tensor:
    output_scale, zero = (_whole(node[position], total) for position in (6, 7))
    steps = unary("round", total.cast("float32") * (scale / output_scale).widened())
    return saturate(steps + zero.cast("float32"), zero.dtype)


@converts("MatMulInteger")
def integer_matmul(node: Node) -> Tensor:
    a = _centred(node[0], node.optional(2), _BY_ROW)
    return matmul(a, _centred(node[1], node.optional(3), _BY_COLUMN))


@converts("QLinearMatMul")
def quantized_matmul(node: Node) -> Tensor:
    a, b = node[0], node[3]
    total = matmul(_centred(a, node[2], _BY_ROW), _centred(b, node[5], _BY_COLUMN))
    rows, columns = _BY_ROW(node[1], a), _BY_COLUMN(node[4], b)
    # The product has no axis for the rows or the columns of a vector.
    if b.rank == 1 and rows.rank:
        rows = movement.reshape(rows, rows.shape[:-1])
    if a.rank == 1 and columns.rank > 1:
        columns = movement.reshape(columns, (*columns.shape[:-2], columns.shape[-1]))
    return _requantized(total, rows * columns, node)


def _convolved(node: Node, x: Tensor, weights: Tensor) -> Tensor:
    """The operands are centred, so the padding stands for the zero point."""
    return convolve(x, weights, Windows.of(node, weights.shape[2:]), node.get("group", 1))


@converts("ConvInteger")
def integer_conv(node: Node) -> Tensor:
    x = _centred(node[0], node.optional(2), _whole)
    return _convolved(node, x, _centred(node[1], node.optional(3), _BY_FILTER))


@converts("QLinearConv")
def quantized_conv(node: Node) -> Tensor:
    x, weights = node[0], node[3]
    total = _convolved(node, _centred(x, node[2], _whole), _centred(weights, node[5], _BY_FILTER))
    if (bias := node.optional(8)) is not None:
        if bias.shape != weights.shape[:1]:
            raise Error(f"the bias {bias} does not fit {weights.shape[0]} output channels")
        total += movement.along(bias, 1, total.rank)
    scales = _BY_FILTER(node[4], weights)
    scales = movement.along(movement.reshape(scales, (math.prod(scales.shape),)), 1, total.rank)
    return _requantized(total, _whole(node[1], x) * scales, node)
