"""A value of the graph: either an array known at import, or a Relax variable."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tvm_ext import relay_ops
from tvm_ext.errors import Error
from tvm_ext.frontend import dtypes, folding
from tvm_ext.frontend.builder import Builder


class Tensor:
    """Arithmetic on tensors folds when the operands are known, and emits Relax otherwise."""

    def __init__(self, value: "np.ndarray | np.generic | relax.Expr") -> None:
        self.shape: tuple[int, ...]
        self.dtype: str
        self.array: np.ndarray | None = None
        if isinstance(value, np.ndarray | np.generic):
            self.array = np.asarray(value)
            self.shape, self.dtype = self.array.shape, self.array.dtype.name
            return
        self.shape, self.dtype = tuple(map(int, value.ty.shape)), str(value.ty.dtype)
        if self.size:
            self.expr = value
        else:
            # An empty tensor has only one value, so no kernel need ever read it.
            self.array = np.empty(self.shape, self.dtype)

    @staticmethod
    def emit(expr: relax.Expr) -> "Tensor":
        if isinstance(expr, relax.Var):
            return Tensor(expr)
        builder = Builder.active()
        expr = builder.normalize(expr)
        if isinstance(expr, tvm.ir.GenericConst):
            return Tensor(expr.value.numpy())
        is_empty = any(int(size) == 0 for size in expr.ty.shape)
        return Tensor(expr if is_empty else builder.emit(expr))

    @staticmethod
    def compute(function: Callable[..., Any], *operands: "Tensor") -> "Tensor":
        """The result of a TE compute. The kernel takes its name from `function`."""
        return Tensor.emit(Builder.active().call_te(function, *(x.expr for x in operands)))

    @cached_property
    def expr(self) -> relax.Expr:
        if self.dtype not in dtypes.SUPPORTED:
            raise Error(f"unsupported element type {self.dtype}")
        array = np.asarray(self.array, order="C")
        return relax.const(tvm.runtime.tensor(array), self.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in dtypes.FLOATS

    def axis(self, axis: int) -> int:
        """`axis` counted from the front."""
        return normalize_axis(axis, self.rank)

    def like(self, value: "Operand | np.ndarray | Sequence[float]") -> "Tensor":
        """A number or array as a constant of this dtype. A tensor is returned as it is."""
        return value if isinstance(value, Tensor) else Tensor(np.array(value).astype(self.dtype))

    def cast(self, dtype: str) -> "Tensor":
        if dtype == self.dtype:
            return self
        if self.array is not None and (folded := folding.cast(self.array, dtype)) is not None:
            return Tensor(folded)
        return Tensor.emit(relax.op.astype(self.expr, dtype))

    def widened(self) -> "Tensor":
        """In float32 if narrower, so that a formula of several steps rounds only once."""
        return self.cast("float32") if self.dtype in ("float16", "bfloat16") else self

    def __add__(self, other: "Operand") -> "Tensor":
        return binary("elementwise_add", self, other)

    def __sub__(self, other: "Operand") -> "Tensor":
        return binary("subtract", self, other)

    def __mul__(self, other: "Operand") -> "Tensor":
        return binary("elementwise_mul", self, other)

    def __truediv__(self, other: "Operand") -> "Tensor":
        return binary("divide", self, other)

    def __lt__(self, other: "Operand") -> "Tensor":
        return binary("less_than", self, other)

    def __gt__(self, other: "Operand") -> "Tensor":
        return binary("greater_than", self, other)

    def __neg__(self) -> "Tensor":
        return unary("negative", self)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


Operand = Tensor | float


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Error(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalize_axes(axes: Sequence[int], rank: int) -> list[int]:
    normalized = [normalize_axis(axis, rank) for axis in axes]
    if len(set(normalized)) < len(normalized):
        raise Error(f"axes {list(axes)} name an axis twice")
    return normalized


def known(*tensors: Tensor) -> list[np.ndarray] | None:
    """The arrays of `tensors`, if all are known at import."""
    arrays = [tensor.array for tensor in tensors if tensor.array is not None]
    return arrays if len(arrays) == len(tensors) else None


def unary(name: str, x: Tensor) -> Tensor:
    """The Relax operator `name`, element by element."""
    if x.array is not None and (folded := folding.unary(name, x.array)) is not None:
        return Tensor(folded)
    return Tensor.emit(getattr(relax.op, name)(x.expr))


def binary(name: str, x: Tensor, y: Operand) -> Tensor:
    """The operator `name` of the broadcast table."""
    y = x.like(y)
    if (arrays := known(x, y)) and (folded := folding.binary(name, *arrays)) is not None:
        return Tensor(folded)
    return Tensor.emit(relay_ops.TABLE[name](x.expr, y.expr))


def where(condition: Tensor, x: Tensor, y: Operand) -> Tensor:
    y = x.like(y)
    if (arrays := known(condition, x, y)) and (folded := folding.where(*arrays)) is not None:
        return Tensor(folded)
    return Tensor.emit(relay_ops.where(condition.expr, x.expr, y.expr))


def reduce(name: str, x: Tensor, axes: Sequence[int], keepdims: bool = True) -> Tensor:
    """The Relax reduction `name`: sum, mean, prod, max or min. No axes means no reduction."""
    axes = sorted(normalize_axes(axes, x.rank))
    if not axes:
        return x
    if x.array is not None:
        return Tensor(folding.reduce(name, x.array, tuple(axes), keepdims))
    return Tensor.emit(getattr(relax.op, name)(x.expr, axes, keepdims))
