"""What the operators compute for one element, as TIR expressions that never trap.

Operands arrive in their working dtype. Nodes are built directly where Python's operators would
let TVM pick another meaning, and no float comparison is negated: the simplifier ignores NaN.
"""

import math
from typing import TypeAlias

import numpy as np
from tvm import ir, tirx
from tvm.tirx import And, Or, Select

from tvm_ext.relay_ops.dtypes import FLOAT, SIGNED, bits_of, cast, dtype_of

Expr: TypeAlias = ir.Expr


def like(value: Expr, number: float) -> Expr:
    return tirx.const(number, dtype_of(value))


def truth(x: Expr) -> Expr:
    return cast(x, "bool")


def logical_xor(x: Expr, y: Expr) -> Expr:
    return tirx.NE(cast(truth(x), "uint8"), cast(truth(y), "uint8"))


def maximum(x: Expr, y: Expr) -> Expr:
    if dtype_of(x) not in FLOAT:
        return tirx.Max(x, y)
    return Select(Or(y < x, tirx.isnan(x)), x, y)


def minimum(x: Expr, y: Expr) -> Expr:
    if dtype_of(x) not in FLOAT:
        return tirx.Min(x, y)
    return Select(Or(x < y, tirx.isnan(x)), x, y)


def not_equal(x: Expr, y: Expr) -> Expr:
    if dtype_of(x) not in FLOAT:
        return tirx.NE(x, y)
    return Or(tirx.NE(x, y), Or(tirx.isnan(x), tirx.isnan(y)))


def isclose(x: Expr, y: Expr, *, rtol: float, atol: float, equal_nan: bool) -> Expr:
    with np.errstate(over="ignore"):  # TVM refuses a literal that is too large for its dtype
        relative, absolute = (
            like(x, value) for value in np.array([rtol, atol], dtype_of(x)).tolist()
        )
    near = tirx.abs(x - y) <= absolute + relative * tirx.abs(y)
    finite = And(tirx.abs(x) < like(x, math.inf), tirx.abs(y) < like(y, math.inf))
    close = Or(tirx.EQ(x, y), And(near, finite))
    return Or(close, And(tirx.isnan(x), tirx.isnan(y))) if equal_nan else close


def log_add_exp(x: Expr, y: Expr) -> Expr:
    # Equal infinities have no difference.
    gap = Select(tirx.EQ(x, y), like(x, 0), tirx.Sub(minimum(x, y), maximum(x, y)))
    return maximum(x, y) + tirx.log1p(tirx.exp(gap))


def _safe_divisor(y: Expr) -> Expr:
    """The divisor, with 1 in place of the two that can trap: 0 and -1."""
    traps = tirx.EQ(y, like(y, 0))
    if dtype_of(y) in SIGNED:
        traps = Or(traps, tirx.EQ(y, like(y, -1)))
    return Select(traps, like(y, 1), y)


def _signs_differ(x: Expr, y: Expr) -> Expr:
    zero = like(x, 0)
    return Or(And(x < zero, zero < y), And(zero < x, y < zero))


def integer_divide(x: Expr, y: Expr) -> Expr:
    quotient = tirx.Div(x, _safe_divisor(y))
    if dtype_of(y) in SIGNED:
        quotient = Select(tirx.EQ(y, like(y, -1)), tirx.Sub(like(x, 0), x), quotient)
    return Select(tirx.EQ(y, like(y, 0)), like(x, 0), quotient)


def integer_fmod(x: Expr, y: Expr) -> Expr:
    return tirx.Mod(x, _safe_divisor(y))


def integer_floor_divide(x: Expr, y: Expr) -> Expr:
    rounded_up = _signs_differ(integer_fmod(x, y), y)
    return tirx.Sub(integer_divide(x, y), cast(rounded_up, dtype_of(x)))


def integer_mod(x: Expr, y: Expr) -> Expr:
    rest = integer_fmod(x, y)
    return Select(_signs_differ(rest, y), rest + y, rest)


def float_mod(x: Expr, y: Expr) -> Expr:
    rest, zero = tirx.Mod(x, y), like(x, 0)
    moved = Select(_signs_differ(rest, y), rest + y, rest)
    return Select(tirx.EQ(rest, zero), tirx.copysign(zero, y), moved)


def float_floor_divide(x: Expr, y: Expr) -> Expr:
    """Divide what is left after the exact remainder: the rounded quotient can be one too high."""
    rest, zero, one = tirx.Mod(x, y), like(x, 0), like(x, 1)
    whole = tirx.Div(Select(tirx.EQ(y, zero), x, x - rest), y)
    quotient = whole - Select(_signs_differ(rest, y), one, zero)
    floor = tirx.floor(quotient)
    nearest = Select(like(x, 0.5) < quotient - floor, floor + one, floor)
    sign = tirx.Mul(tirx.copysign(one, x), tirx.copysign(one, y))
    return Select(tirx.EQ(quotient, zero), tirx.copysign(zero, sign), nearest)


def mixed_pow(x: Expr, y: Expr) -> Expr:
    """A power in float64. An integer base truncates and saturates it, and turns NaN into 0."""
    power = tirx.pow(cast(x, "float64"), cast(y, "float64"))
    dtype = dtype_of(x)
    if dtype in FLOAT:
        return power
    lowest, highest = tirx.min_value(dtype), tirx.max_value(dtype)
    ceiling = 2.0 ** (bits_of(dtype) - (dtype in SIGNED))
    floor = -ceiling if dtype in SIGNED else 0.0
    inside = Select(power <= like(power, floor), lowest, cast(power, dtype))
    saturated = Select(like(power, ceiling) <= power, highest, inside)
    return Select(tirx.isnan(power), like(x, 0), saturated)


def _shift_fits(count: Expr) -> Expr:
    return And(like(count, 0) <= count, count < like(count, bits_of(dtype_of(count))))


def _masked(count: Expr) -> Expr:
    return count & like(count, bits_of(dtype_of(count)) - 1)


def left_shift(x: Expr, count: Expr) -> Expr:
    return Select(_shift_fits(count), x << _masked(count), like(x, 0))


def logical_right_shift(x: Expr, count: Expr) -> Expr:
    unsigned = f"uint{bits_of(dtype_of(x))}"
    shifted = cast(x, unsigned) >> cast(_masked(count), unsigned)
    return Select(_shift_fits(count), cast(shifted, dtype_of(x)), like(x, 0))


def right_shift(x: Expr, count: Expr) -> Expr:
    if dtype_of(x) not in SIGNED:
        return logical_right_shift(x, count)
    return x >> Select(_shift_fits(count), count, like(count, bits_of(dtype_of(x)) - 1))
