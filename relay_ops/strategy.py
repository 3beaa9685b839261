"""Choosing an implementation for a call and a target, and registering new ones."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tvm
from tvm import ir, relax, s_tir, te
from tvm.relax.utils import gen_call_tir_inputs

from tvm_ext.errors import Error
from tvm_ext.relay_ops import stock
from tvm_ext.relay_ops.computes import Compute, from_element, stretch, tensor_dtype
from tvm_ext.relay_ops.dtypes import ANY, NUMBER, dtype_of
from tvm_ext.relay_ops.operator import PREFIX, Implementation, Operator, naming
from tvm_ext.relay_ops.shapes import same_size
from tvm_ext.relay_ops.table import TABLE, register

# TVM's OpPatternKind, which stock FuseOps and our own fusion both obey.
BROADCAST_PATTERN = 1
OPAQUE_PATTERN = 8


def register_operator(
    name: str,
    element: Callable[..., ir.Expr],
    *,
    dtypes: Sequence[str] = NUMBER,
    result: str | None = None,
) -> Operator:
    """Add a broadcast operator, and return the function that calls it in Relax.

    `element` takes one TIR expression for each operand. The operands share a dtype from `dtypes`,
    which the result has too unless `result` names another.
    """
    if not (name.isidentifier() and name.isascii()):
        raise Error(f"an operator's name must be an identifier, not {name!r}")
    if unknown := [dtype for dtype in (*dtypes, result) if dtype and dtype not in ANY]:
        raise Error(f"{name}: {unknown[0]!r} is not one of {', '.join(ANY)}")
    parameters = inspect.signature(element).parameters.values()
    operands = (None,) * sum(parameter.default is parameter.empty for parameter in parameters)
    generic = Implementation("generic", from_element(element, result))
    summary = inspect.getdoc(element) or ""
    return register(Operator(name, summary, tuple(dtypes), [generic], operands, result))


def register_implementation(
    operator: Operator | str,
    compute: Compute,
    *,
    name: str | None = None,
    target: str | None = None,
    condition: Callable[[ir.Call], bool] | None = None,
    priority: int = 20,
    schedule: Callable[[s_tir.Schedule], None] | None = None,
) -> None:
    """Offer another way to compute an operator. Built-in ones have a priority of at most 10.

    `compute` takes TE tensors, already broadcast to the result's shape, and the operator's
    attributes. It is used on targets of kind `target` for calls that satisfy `condition`, and is
    fused and scheduled by the pipeline unless it brings its own `schedule`.
    """
    if isinstance(operator, str):
        if operator not in TABLE:
            raise Error(f"there is no operator named {operator!r}")
        operator = TABLE[operator]
    operator.implementations.append(
        Implementation(name or compute.__name__, compute, condition, priority, target, schedule)
    )


def select(operator: Operator, call: ir.Call, target: tvm.target.Target) -> Implementation:
    """The applicable implementation of highest priority, the latest among equals."""
    applicable = [
        candidate
        for candidate in reversed(operator.implementations)
        if candidate.target in (None, target.kind.name)
        and (candidate.condition is None or candidate.condition(call))
    ]
    return max(applicable, key=lambda candidate: candidate.priority)


def legalize_map(target: Any) -> dict[str, stock.Legalizer]:
    """The strategies for a target, as `LegalizeOps(customize_legalize_map=...)` takes them."""
    target = tvm.target.Target(target)
    own = {PREFIX + name: partial(_legalize, operator, target) for name, operator in TABLE.items()}
    return {**stock.LEGALIZERS, **own}


def _legalize(
    operator: Operator, target: tvm.target.Target, builder: relax.BlockBuilder, call: ir.Call
) -> ir.Expr:
    chosen = select(operator, call, target)
    broadcast = operator.broadcast(call)
    attributes = {name: call.attrs[name] for name in operator.attributes}

    def compute(shape: list[ir.Expr], *tensors: te.Tensor) -> te.Tensor:
        wide = [stretch(x, at, shape) for x, at in zip(tensors, broadcast.placements, strict=True)]
        result = chosen.compute(*wide, **attributes)
        fits = len(result.shape) == len(shape) and all(map(same_size, result.shape, shape))
        if not fits or tensor_dtype(result) != dtype_of(call):
            raise Error(
                f"implementation {chosen.name!r} gives another shape or dtype than {call.ty}"
            )
        return result

    with naming(operator.name, operator.tensors(call)):
        function, arguments, out_ty = gen_call_tir_inputs(
            compute, relax.ShapeExpr(broadcast.shape), *operator.tensors(call)
        )
    attrs: dict[str, Any] = {"op_pattern": BROADCAST_PATTERN}
    if chosen.schedule:
        schedule = s_tir.Schedule(function)
        chosen.schedule(schedule)
        function = schedule.mod["main"].without_attr("global_symbol")
        attrs = {"op_pattern": OPAQUE_PATTERN, "tirx.is_scheduled": True}
    name = builder.add_func(function.with_attrs(attrs), operator.name)
    return relax.call_tir(name, arguments, out_ty)
