"""Integer powers, exact and with wrap-around."""

from functools import partial

from tvm import ir, te, tirx
from tvm.tirx import Mul, Select

from tvm_ext.relay_ops.computes import elementwise, tensor_dtype
from tvm_ext.relay_ops.dtypes import SIGNED, bits_of, cast, dtype_of
from tvm_ext.relay_ops.elements import like

_BITS_PER_STAGE = 4  # a stage's expression doubles with each bit


def integer_pow(base: te.Tensor, exponent: te.Tensor) -> te.Tensor:
    """Square and multiply for a quarter of the base's width, and a closed form for the rest."""
    exponent_bits = bits_of(tensor_dtype(exponent))
    low_bits = min(max(bits_of(tensor_dtype(base)) // 4, _BITS_PER_STAGE), exponent_bits)
    product, squared = elementwise(lambda x: like(x, 1), base), base
    for first in range(0, low_bits, _BITS_PER_STAGE):
        product = elementwise(partial(_times_bits, first), product, squared, exponent)
        squared = elementwise(lambda x: _square(x, _BITS_PER_STAGE), squared)
    if low_bits < exponent_bits:
        high = elementwise(lambda y: y >> like(y, low_bits), exponent)
        product = elementwise(Mul, product, elementwise(_power_of_square, squared, high))
    return elementwise(_truncated, product, base, exponent)


def _bit(value: ir.Expr, position: int) -> ir.Expr:
    return tirx.NE((value >> like(value, position)) & like(value, 1), like(value, 0))


def _square(value: ir.Expr, times: int) -> ir.Expr:
    return _square(Mul(value, value), times - 1) if times else value


def _times_bits(first: int, product: ir.Expr, x: ir.Expr, y: ir.Expr) -> ir.Expr:
    for step in range(_BITS_PER_STAGE):
        product = Mul(product, Select(_bit(y, first + step), _square(x, step), like(x, 1)))
    return product


def _power_of_square(square: ir.Expr, count: ir.Expr) -> ir.Expr:
    """`square` to the power `count`, where it is a number squared width / 4 times or more.

    An even number has become 0. An odd one has become 1 + t with t to the fourth 0, so the
    binomial series ends after four terms.
    """
    one, bits = like(square, 1), bits_of(dtype_of(square))
    t, m = tirx.Sub(square, one), cast(count, dtype_of(square))
    minus_a_third = like(square, 2**bits // 3)  # three times it is -1
    linear = Mul(m, t)
    quadratic = Mul(Mul(linear, tirx.Sub(m, one)), t >> one)
    cubic = Mul(Mul(quadratic, tirx.Sub(like(m, 2), m)), Mul(t, minus_a_third))
    series = tirx.Add(tirx.Add(one, linear), tirx.Add(quadratic, cubic))
    return Select(_bit(square, 0), series, cast(tirx.EQ(count, like(count, 0)), dtype_of(square)))


def _truncated(product: ir.Expr, x: ir.Expr, y: ir.Expr) -> ir.Expr:
    # For a base of 1 or -1 only the exponent's parity counts, which its bits already give.
    unit = tirx.EQ(x, like(x, 1))
    if dtype_of(x) in SIGNED:
        unit = tirx.Or(unit, tirx.EQ(x, like(x, -1)))
    return Select(tirx.Or(like(y, 0) <= y, unit), product, like(x, 0))
