"""A broadcast operator: one declaration from which its Relax operator follows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tvm_ffi
from tvm import ir, relax

from tvm_ext.errors import Error
from tvm_ext.geometry.broadcast import align, place
from tvm_ext.relay_ops.computes import Compute
from tvm_ext.relay_ops.dtypes import describe_dtypes, dtype_of
from tvm_ext.relay_ops.layouts import Layouts, common_layout, layout_rank
from tvm_ext.relay_ops.shapes import Broadcast, broadcast

PREFIX = "tvm_ext."

# Without this, an Error raised in a callback comes back out of TVM as a RuntimeError.
tvm_ffi.register_error("tvm_ext.Error", Error)


class OnnxForm(NamedTuple):
    """An ONNX operator, with the attribute values under which it means this one."""

    op_type: str
    attributes: Mapping[str, Any] = {}


@dataclass(frozen=True)
class Implementation:
    """One way to compute an operator. The highest priority that applies is used."""

    name: str
    compute: Compute
    """TE tensors, already broadcast to the result's shape, and attributes -> the result."""
    condition: Callable[[ir.Call], bool] | None = None
    priority: int = 10
    target: str | None = None
    """A target kind such as "llvm" or "cuda"; None for all."""
    schedule: Callable[[Any], None] | None = None
    """Schedules a `tvm.s_tir.Schedule` and keeps it unfused. None leaves both to the pipeline."""


@dataclass(eq=False)
class Operator:
    """Calling it builds a Relax call: `operator(x, y, axis=-1, **attributes)`."""

    name: str
    summary: str
    dtypes: tuple[str, ...]
    """What the operands that share a dtype may be."""
    implementations: list[Implementation]
    operands: tuple[tuple[str, ...] | None, ...] = (None, None)
    """For each operand None, if it has the shared dtype, or the dtypes that it may have."""
    result: str | None = None
    """The result's dtype, if it is not the shared one."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Defaults of the attributes that the computes take."""
    onnx: tuple[OnnxForm, ...] = ()
    relax_op: str | None = None
    """The stock Relax operator with the same meaning."""

    def __call__(self, *operands: ir.Expr, axis: int = -1, **attributes: Any) -> ir.Call:
        if unknown := sorted(set(attributes) - set(self.attributes)):
            raise Error(f"{self.name} has no attribute {unknown[0]!r}")
        return self._call(operands, (), {"axis": axis, **self.attributes, **attributes})

    def _call(
        self, operands: Sequence[ir.Expr], more: Sequence[ir.Expr], attributes: dict[str, Any]
    ) -> ir.Call:
        if len(operands) != len(self.operands) or not all(isinstance(x, ir.Expr) for x in operands):
            given = ", ".join(type(operand).__name__ for operand in operands)
            raise Error(f"{self.name} takes {len(self.operands)} Relax tensors, not ({given})")
        call = ir.Call(ir.Op.get(PREFIX + self.name), [*operands, *more], attributes)
        if not any(operand.ty.is_missing() for operand in operands):
            self.infer_type(call)  # fail at the caller's line, not when the call is emitted
        return call

    def tensors(self, call: ir.Call) -> list[ir.Expr]:
        return list(call.args)[: len(self.operands)]

    def infer_type(self, call: ir.Call) -> relax.TensorType:
        tensors = self.tensors(call)
        with naming(self.name, tensors):
            dtype = self._infer_dtype([dtype_of(tensor) for tensor in tensors])
            return relax.TensorType(self.broadcast(call).shape, dtype, tensors[0].ty.vdevice)

    def _infer_dtype(self, dtypes: list[str]) -> str:
        pairs = list(zip(dtypes, self.operands, strict=True))
        for position, (dtype, allowed) in enumerate(pairs, 1):
            if dtype not in (allowed := allowed or self.dtypes):
                raise Error(f"operand {position} is {dtype}; it takes {describe_dtypes(allowed)}")
        shared = {dtype for dtype, allowed in pairs if allowed is None}
        if len(shared) > 1:
            raise Error("the operands must have the same dtype")
        return self.result or shared.pop()

    def broadcast(self, call: ir.Call) -> Broadcast:
        shapes = [shape_of(tensor) for tensor in self.tensors(call)]
        return broadcast(shapes, align([len(shape) for shape in shapes], int(call.attrs["axis"])))

    def infer_layout(self, call: ir.Call, layouts: Sequence[str | None]) -> Layouts:
        """Given the operands' layouts, the result's and the ones that the operands must have."""
        tensors = self.tensors(call)
        with naming(self.name, tensors):
            if len(layouts) != len(tensors):
                raise Error(f"{len(layouts)} layouts were given")
            return self._layouts(call, [tensor.ty.ndim for tensor in tensors], layouts)

    def _layouts(self, call: ir.Call, ranks: list[int], layouts: Sequence[str | None]) -> Layouts:
        return common_layout(ranks, layouts)


class BroadcastTo(Operator):
    """The operator whose result shape is given, not inferred."""

    def __call__(  # type: ignore[override]
        self,
        x: ir.Expr,
        out_shape: Sequence[int | ir.Expr] | relax.ShapeExpr,
        broadcast_axes: Sequence[int] | None = None,
        out_layouts: str | None = None,
    ) -> ir.Call:
        if not isinstance(out_shape, relax.ShapeExpr):
            if any(isinstance(size, int) and size < 0 for size in out_shape):
                raise Error(f"{self.name}: out_shape {list(out_shape)} has a negative size")
            out_shape = relax.ShapeExpr(list(out_shape))
        attributes: dict[str, Any] = {"out_layouts": out_layouts or ""}
        if broadcast_axes is not None:
            attributes["broadcast_axes"] = [int(axis) for axis in broadcast_axes]
        return self._call([x], [out_shape], attributes)

    def broadcast(self, call: ir.Call) -> Broadcast:
        shape, result = shape_of(call.args[0]), list(call.args[1].values)
        axes = call.attrs.get("broadcast_axes")
        placement = place(len(shape), len(result), None if axes is None else list(axes))
        return broadcast([shape], [placement], result)

    def _layouts(self, call: ir.Call, ranks: list[int], layouts: Sequence[str | None]) -> Layouts:
        output, rank = str(call.attrs["out_layouts"]), len(call.args[1].values)
        if output and layout_rank(output) != rank:
            raise Error(f"layout {output} does not describe a result of rank {rank}")
        return Layouts(output or None, common_layout(ranks, layouts).inputs)


def has_shape(value: ir.Expr) -> bool:
    return isinstance(value.ty, relax.TensorType) and isinstance(value.ty.shape, relax.ShapeExpr)


def shape_of(tensor: ir.Expr) -> list[ir.Expr]:
    return list(tensor.ty.shape.values)


@contextmanager
def naming(name: str, operands: Sequence[ir.Expr]) -> Iterator[None]:
    """Put the operator and its operands in front of any error."""

    def describe(operand: ir.Expr) -> str:
        if not has_shape(operand):
            return str(operand.ty)
        sizes = (str(getattr(size, "value", size)) for size in shape_of(operand))
        return f"{dtype_of(operand)}[{', '.join(sizes)}]"

    try:
        if not all(map(has_shape, operands)):
            raise Error("operands must be tensors whose shape is known, if only by symbols")
        yield
    except Error as error:
        raise Error(f"{name}({', '.join(map(describe, operands))}): {error}") from None


def register_relax_op(name: str, infer_type: Callable[[ir.Call], ir.Type]) -> None:
    """Add a pure Relax operator, under a prefix that no stock operator has."""
    ir.register_op_attr(PREFIX + name, "FInferType", lambda call, _builder: infer_type(call))
    ir.register_op_attr(PREFIX + name, "FPurity", True)
