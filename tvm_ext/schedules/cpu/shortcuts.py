"""Cheaper ways to compute a value, which its surroundings allow."""

import numpy as np

from tvm_ext.kernel import nests
from tvm_ext.kernel.nests import Nest, Rewriter
from tvm_ext.kernel.storage import widen
from tvm_ext.kernel.values import Value, apply
from tvm_ext.schedules.cpu.machine import Machine

_ON_THE_DIVIDER = {"div", "sqrt", "rsqrt", "erf", "tanh", "sigmoid"}


def prepare(nest: Nest, machine: Machine) -> Nest:
    nest = Rewriter(then=_mark_shifted_exp).nest(widen(nest))
    divisions = [node for node in nests.nodes(nest) if node.op in _ON_THE_DIVIDER]
    # One division runs beside the other instructions; a second has to wait for it.
    if machine.has_fma and len(divisions) > 1:
        nest = Rewriter(then=_multiply_by_reciprocal).nest(nest)
    return nest


def _mark_shifted_exp(_old: Value, node: Value) -> Value:
    """exp(x - max(x)) has no positive argument, which saves it a quarter of its instructions."""
    if node.op == "exp" and node.dtype == "float32" and node.args[0].op == "sub":
        x, shift = node.args[0].args
        if shift.op == "reduce" and shift.detail.combiner == "max" and shift.args[0] is x:
            return apply("exp_nonpositive", *node.args)
    return node


def _multiply_by_reciprocal(_old: Value, node: Value) -> Value:
    """x / c as x·high + x·low, where high + low is 1 / c to 47 bits (Brisebarre and Muller).

    Both parts have one sign, so infinities and zeros come out as from a division.
    """
    if node.op != "div" or node.dtype != "float32":
        return node
    x, divisor = node.args
    if divisor.op != "const" or not 1 < abs(divisor.detail) < 2**20:  # nothing can overflow
        return node
    reciprocal = 1 / divisor.detail
    high = np.float32(reciprocal)
    if abs(float(high)) >= abs(reciprocal):
        high = np.nextafter(high, np.float32(0))
    return apply("fma", x, float(high), apply("mul", x, reciprocal - float(high)))
