"""Operators of any number of operands, as chains of binary ones: nothing is stacked."""

from functools import reduce

from tvm import ir, relax

from tvm_ext.errors import Error
from tvm_ext.relay_ops import table
from tvm_ext.relay_ops.dtypes import dtype_of
from tvm_ext.relay_ops.operator import Operator


def _chain(operator: Operator, tensors: tuple[ir.Expr, ...]) -> ir.Expr:
    if not tensors:
        raise Error(f"a chain of {operator.name} needs at least one operand")
    return reduce(operator, tensors)


def add_n(*tensors: ir.Expr) -> ir.Expr:
    return _chain(table.elementwise_add, tensors)


def max_n(*tensors: ir.Expr) -> ir.Expr:
    return _chain(table.maximum, tensors)


def min_n(*tensors: ir.Expr) -> ir.Expr:
    return _chain(table.minimum, tensors)


def mean_n(*tensors: ir.Expr) -> ir.Expr:
    total = add_n(*tensors)
    typed = relax.BlockBuilder.current().normalize(total) if total.ty.is_missing() else total
    return table.divide(typed, relax.const(len(tensors), dtype_of(typed)))
