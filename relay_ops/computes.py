"""TE computes from which the operators are put together."""

from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, te, tirx

from tvm_ext.geometry.broadcast import Placement
from tvm_ext.relay_ops.dtypes import cast, widen
from tvm_ext.relay_ops.shapes import same_size, static_size

Compute = Callable[..., te.Tensor]
STRETCHED = "stretched_operand"
"""The name of the stages that broadcast an operand."""


def tensor_dtype(tensor: te.Tensor) -> str:
    return str(tensor.dtype)


def elementwise(element: Callable[..., ir.Expr], *tensors: te.Tensor) -> te.Tensor:
    """Apply `element` at each position of tensors of one shape."""
    return te.compute(
        tensors[0].shape, lambda *at: element(*(tensor(*at) for tensor in tensors)), name="element"
    )


def copy(tensor: te.Tensor) -> te.Tensor:
    return elementwise(lambda value: value, tensor)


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
        shape,
        lambda *at: tensor(*(read(at[d], size, shape[d]) for size, d in sizes)),
        name=STRETCHED,
    )
