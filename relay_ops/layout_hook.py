"""Lets TVM's ConvertLayout carry a layout through a broadcast, instead of converting back."""

from collections.abc import Mapping
from functools import partial
from string import ascii_uppercase
from typing import Any

from tvm import ir, s_tir

from tvm_ext.relay_ops.calls import PREFIX, shape_of
from tvm_ext.relay_ops.layouts import blocks, common_layout, layout_axes
from tvm_ext.relay_ops.operator import Operator
from tvm_ext.relay_ops.shapes import static_size


def follow_layouts(operator: Operator) -> None:
    ir.register_op_attr(PREFIX + operator.name, "FRelaxInferLayout", partial(_infer, operator))


def _infer(operator: Operator, call: ir.Call, _desired: Any, known: Mapping[ir.Var, Any]) -> Any:
    """ConvertLayout names a tensor's original axes A, B, C...; `known` is how they now lie."""
    tensors = operator.tensors(call)
    rank = max(x.ty.ndim for x in tensors)
    inputs = [ascii_uppercase[: x.ty.ndim] for x in tensors]
    output, axis = ascii_uppercase[:rank], int(call.attrs["axis"])
    current = [
        str(known[x].layout.name) if isinstance(x, ir.Var) and x in known else original
        for x, original in zip(tensors, inputs, strict=True)
    ]
    changed = [x for x, was in zip(current, inputs, strict=True) if x != was and was == output]
    winner = common_layout([len(layout_axes(x)) for x in changed], changed).output
    if winner and (moved := _axis_under(winner, operator, call)) is not None:
        inputs = [winner if x == output else x for x in inputs]
        output, axis = winner, moved
    return ir.make_node(
        "relax.transform.InferLayoutOutput",
        input_layouts=[_decision(x) for x in inputs],
        output_layouts=[_decision(output)],
        new_attrs=ir.Call(call.op, [], {**dict(call.attrs.items()), "axis": axis}).attrs,
        new_args={},
    )


def _axis_under(layout: str, operator: Operator, call: ir.Call) -> int | None:
    """The `axis` at which operands of lower rank lie unchanged, or None if there is none."""
    broadcast, axes, split = operator.broadcast(call), layout_axes(layout), blocks(layout)
    starts = set()
    for tensor, placement in zip(operator.tensors(call), broadcast.placements, strict=True):
        names = [ascii_uppercase[dimension] for dimension in placement]
        sizes = {n: static_size(x) or 0 for n, x in zip(names, shape_of(tensor), strict=True)}
        if len(placement) == len(broadcast.shape):
            # A size that is stretched, or may be, cannot be cut into blocks.
            if any(not sizes[name] or sizes[name] % block for name, block in split.items()):
                return None
        elif names:
            start = axes.index(names[0])
            if axes[start : start + len(names)] != names or not split.keys().isdisjoint(names):
                return None
            starts.add(start)
    return None if len(starts) > 1 else max(starts, default=-1)


def _decision(layout: str) -> Any:
    return ir.make_node(
        "relax.transform.LayoutDecision", layout=s_tir.slayout(layout), is_unknown_dim=False
    )
