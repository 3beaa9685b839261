"""Reductions that keep NaN and infinities, and the normalisations built from them."""

import math
from collections.abc import Callable, Sequence

from tvm import ir, te, tirx

from tvm_ext.geometry.broadcast import Placement
from tvm_ext.relay_ops import elements
from tvm_ext.relay_ops.computes import elementwise, stretch, tensor_dtype
from tvm_ext.relay_ops.dtypes import FLOAT, cast, dtype_of, widen, working_dtype
from tvm_ext.relay_ops.elements import like
from tvm_ext.relay_ops.shapes import static_size

Axes = Sequence[int] | None


def _extreme(sign: int) -> Callable[[str], ir.Expr]:
    def identity(dtype: str) -> ir.Expr:
        if str(dtype) in FLOAT:
            return tirx.const(sign * math.inf, dtype)
        return tirx.max_value(dtype) if sign > 0 else tirx.min_value(dtype)

    return identity


_REDUCERS = {
    "sum": te.sum,
    "prod": te.comm_reducer(lambda x, y: x * y, lambda dtype: tirx.const(1, dtype), "prod"),
    "max": te.comm_reducer(elements.maximum, _extreme(-1), "max"),
    "min": te.comm_reducer(elements.minimum, _extreme(+1), "min"),
}


def rounded(x: te.Tensor, dtype: str) -> te.Tensor:
    return x if tensor_dtype(x) == dtype else elementwise(lambda value: cast(value, dtype), x)


def _dimensions(x: te.Tensor, axes: Axes) -> list[int]:
    rank = len(x.shape)
    return list(range(rank)) if axes is None else sorted({int(axis) % rank for axis in axes})


def _fold(kind: str, x: te.Tensor, axes: Axes, keepdims: bool = True) -> te.Tensor:
    """Reduce in the working dtype, and leave the result in it."""
    loops = {d: te.reduce_axis((0, x.shape[d]), f"k{d}") for d in _dimensions(x, axes)}
    if not loops:
        return elementwise(widen, x)
    kept = [d for d in range(len(x.shape)) if keepdims or d not in loops]

    def element(*at: ir.Expr) -> ir.Expr:
        position = dict(zip(kept, at, strict=True)) | loops
        value = widen(x(*(position[d] for d in range(len(x.shape)))))
        return _REDUCERS[kind](value, axis=list(loops.values()))

    return te.compute([1 if d in loops else x.shape[d] for d in kept], element, name=kind)


def _mean(x: te.Tensor, axes: Axes, keepdims: bool = True) -> te.Tensor:
    count = math.prod((x.shape[d] for d in _dimensions(x, axes)), start=tirx.const(1, "int64"))

    def divide(total: ir.Expr) -> ir.Expr:
        if dtype_of(total) not in FLOAT:
            wide = cast(total, "uint64" if dtype_of(total) == "uint64" else "int64")
            return elements.integer_divide(wide, count.astype(dtype_of(wide)))
        if static_size(count) == 0:
            return like(total, math.nan)
        return tirx.Div(total, count.astype(dtype_of(total)))

    if tensor_dtype(x) not in (*FLOAT, "uint64"):
        x = rounded(x, "int64")  # the sum need not fit the type that the mean fits
    return elementwise(divide, _fold("sum", x, axes, keepdims))


def _combine(element: Callable[..., ir.Expr], x: te.Tensor, *statistics: te.Tensor) -> te.Tensor:
    """Apply `element` to x, in its working dtype, and to statistics kept in x's rank."""
    whole = tuple(range(len(x.shape)))
    wide = (stretch(statistic, whole, x.shape) for statistic in statistics)
    return elementwise(lambda value, *others: element(widen(value), *others), x, *wide)


def _mean_square(x: te.Tensor, axes: Axes, keepdims: bool = True) -> te.Tensor:
    return _mean(_combine(lambda value: value * value, x), axes, keepdims)


def _centred(x: te.Tensor, axes: Axes) -> te.Tensor:
    # A second pass over centred values: E[x²] - E[x]² cancels when the mean is large.
    return _combine(tirx.Sub, x, _mean(x, axes))


def reduce(kind: str, x: te.Tensor, axes: Axes, keepdims: bool) -> te.Tensor:
    """`kind` is sum, prod, max, min, mean, variance or std."""
    if kind in _REDUCERS:
        result = _fold(kind, x, axes, keepdims)
    elif kind == "mean":
        result = _mean(x, axes, keepdims)
    else:
        result = _mean_square(_centred(x, axes), axes, keepdims)
        result = elementwise(tirx.sqrt, result) if kind == "std" else result
    return rounded(result, tensor_dtype(x))


def softmax(x: te.Tensor, axis: int, log: bool) -> te.Tensor:
    shifted = _combine(tirx.Sub, x, _fold("max", x, [axis]))
    powers = elementwise(tirx.exp, shifted)
    total = _fold("sum", powers, [axis])
    if log:
        return rounded(_combine(tirx.Sub, shifted, elementwise(tirx.log, total)), tensor_dtype(x))
    # The total lies between 1 and the axis's size, so its reciprocal is safe.
    scale = elementwise(lambda value: tirx.Div(like(value, 1), value), total)
    return rounded(_combine(tirx.Mul, powers, scale), tensor_dtype(x))


def normalize(x: te.Tensor, axes: Axes, epsilon: float, centre: bool) -> te.Tensor:
    """Scale to a unit root mean square, in the working dtype."""
    x = _centred(x, axes) if centre else x
    scale = elementwise(lambda mean: tirx.rsqrt(mean + like(mean, epsilon)), _mean_square(x, axes))
    return _combine(tirx.Mul, x, scale)


def scale_and_shift(
    x: te.Tensor, scale: te.Tensor | None, shift: te.Tensor | None, placement: Placement, dtype: str
) -> te.Tensor:
    """The learned part of a normalisation, whose parameters span the dimensions in `placement`."""
    for element, parameter in ((tirx.Mul, scale), (tirx.Add, shift)):
        if parameter is not None:
            wide = stretch(rounded(parameter, working_dtype(dtype)), placement, x.shape)
            x = elementwise(element, x, wide)
    return rounded(x, dtype)
