"""Shape inference for broadcasts, over constant and symbolic sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import ir, tirx

from tvm_ext.errors import Error
from tvm_ext.geometry.broadcast import Placement

Shape = Sequence[ir.Expr]


@dataclass(frozen=True)
class Broadcast:
    """A result's shape, each operand's place in it, and what only run time can confirm."""

    shape: list[ir.Expr]
    placements: list[Placement]
    conditions: list[ir.Expr]


def static_size(size: ir.Expr) -> int | None:
    return size.value if isinstance(size, tirx.IntImm) else None


def same_size(left: ir.Expr, right: ir.Expr) -> bool:
    if isinstance(left, tirx.IntImm) and isinstance(right, tirx.IntImm):
        return bool(left.value == right.value)
    return tvm_ffi.structural_equal(left, right) or tvm.sym.Analyzer().can_prove_equal(left, right)


def broadcast(
    shapes: Sequence[Shape], placements: list[Placement], result: Shape | None = None
) -> Broadcast:
    """Pair the operands' sizes up; they must fit `result` if it is given."""
    columns: list[list[ir.Expr]] = [[] for _ in (result or range(max(map(len, shapes))))]
    for shape, placement in zip(shapes, placements, strict=True):
        for size, dimension in zip(shape, placement, strict=True):
            if static_size(size) != 1:
                columns[dimension].append(size)
    full_sizes = list(result or map(_common_size, columns))
    conditions = []
    for full, column in zip(full_sizes, columns, strict=True):
        for size in column:
            if same_size(size, full):
                continue
            if static_size(size) is not None and static_size(full) is not None:
                raise Error(f"sizes {size.value} and {full.value} do not broadcast")
            conditions.append(tirx.Or(tirx.EQ(size, full), _is_one(size)))
    return Broadcast(full_sizes, placements, conditions)


def _is_one(size: ir.Expr) -> ir.Expr:
    return tirx.EQ(size, tirx.const(1, "int64"))


def _common_size(sizes: list[ir.Expr]) -> ir.Expr:
    """The first size that is not 1. The maximum would be wrong for 0 against 1."""
    for size in sizes:
        if static_size(size) is not None:
            return size
    distinct: list[ir.Expr] = []
    for size in sizes:
        distinct += [new for new in _choices(size) if not any(same_size(new, d) for d in distinct)]
    common = distinct.pop() if distinct else tirx.const(1, "int64")
    for size in reversed(distinct):
        common = tirx.Select(_is_one(size), common, size)
    return common


def _choices(size: ir.Expr) -> list[ir.Expr]:
    """Undo `_common_size`, so that sizes do not grow along a chain of operators."""
    if isinstance(size, tirx.Select) and tvm_ffi.structural_equal(
        size.condition, _is_one(size.false_value)
    ):
        return [size.false_value, *_choices(size.true_value)]
    return [size]
