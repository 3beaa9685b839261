"""TE computes from which the operators are put together."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, te, tirx

from tvm_ext.geometry.broadcast import Placement
from tvm_ext.relay_ops.dtypes import SIGNED, bits_of, cast, widen
from tvm_ext.relay_ops.elements import like
from tvm_ext.relay_ops.shapes import same_size, static_size

Compute = Callable[..., te.Tensor]
_BITS_PER_STAGE = 4  # a stage's expression doubles with each bit


def tensor_dtype(tensor: te.Tensor) -> str:
    return str(tensor.dtype)


def elementwise(element: Callable[..., ir.Expr], *tensors: te.Tensor) -> te.Tensor:
    """Apply `element` at each position of tensors of one shape."""
    return te.compute(
        tensors[0].shape, lambda *at: element(*(tensor(*at) for tensor in tensors)), name="element"
    )


def from_element(element: Callable[..., ir.Expr], dtype: str | None = None) -> Compute:
    """The compute that runs `element` in the working dtype and rounds to `dtype` once.

    Without `dtype`, the result has the first operand's.
    """

    def compute(*tensors: te.Tensor, **attributes: Any) -> te.Tensor:
        result = dtype or tensor_dtype(tensors[0])
        return elementwise(
            lambda *xs: cast(element(*map(widen, xs), **attributes), result), *tensors
        )

    return compute


def stretch(tensor: te.Tensor, placement: Placement, shape: Sequence[ir.Expr]) -> te.Tensor:
    """Broadcast to `shape`. A symbolic size that may be 1 at run time gets a stride of 0 or 1."""

    def read(index: ir.Expr, size: ir.Expr, full: ir.Expr) -> ir.Expr:
        if static_size(size) == 1:
            return tirx.const(0, "int64")
        if same_size(size, full) or static_size(size) is not None:
            return index
        return index * tirx.Cast("int64", tirx.EQ(size, full))

    sizes = list(zip(tensor.shape, placement, strict=True))
    if len(sizes) == len(shape) and all(same_size(size, shape[d]) for size, d in sizes):
        return tensor
    return te.compute(
        shape, lambda *at: tensor(*(read(at[d], size, shape[d]) for size, d in sizes)), name="wide"
    )


def integer_pow(base: te.Tensor, exponent: te.Tensor) -> te.Tensor:
    """Square and multiply, exactly and with wrap-around."""

    def bit(value: ir.Expr, position: int) -> ir.Expr:
        return tirx.NE((value >> like(value, position)) & like(value, 1), like(value, 0))

    def square(value: ir.Expr, times: int) -> ir.Expr:
        return square(tirx.Mul(value, value), times - 1) if times else value

    def multiply(first: int) -> Callable[..., ir.Expr]:
        def element(product: ir.Expr, x: ir.Expr, y: ir.Expr) -> ir.Expr:
            for step in range(_BITS_PER_STAGE):
                factor = tirx.Select(bit(y, first + step), square(x, step), like(x, 1))
                product = tirx.Mul(product, factor)
            return product

        return element

    def truncate(product: ir.Expr, x: ir.Expr, y: ir.Expr) -> ir.Expr:
        # For a base of 1 or -1 only the exponent's parity counts, which its bits already give.
        unit = tirx.EQ(x, like(x, 1))
        if tensor_dtype(base) in SIGNED:
            unit = tirx.Or(unit, tirx.EQ(x, like(x, -1)))
        return tirx.Select(tirx.Or(like(y, 0) <= y, unit), product, like(x, 0))

    product, squared = elementwise(lambda x: like(x, 1), base), base
    for first in range(0, bits_of(tensor_dtype(exponent)), _BITS_PER_STAGE):
        product = elementwise(multiply(first), product, squared, exponent)
        squared = elementwise(lambda x: square(x, _BITS_PER_STAGE), squared)
    return elementwise(truncate, product, base, exponent)
