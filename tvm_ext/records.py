"""Describes the launches of a scheduled module."""

import tvm
from tvm import IRModule, ir, relax

from tvm_ext.geometry.index import product
from tvm_ext.kernel.symbols import Symbols
from tvm_ext.passes.dataflow import called_function
from tvm_ext.passes.provenance import sources_of
from tvm_ext.schedules.rule import RANGE, RULE
from tvm_ext.signature import Kernel


def kernels_of(mod: IRModule) -> tuple[Kernel, ...]:
    bindings = [binding for block in mod["main"].body.blocks for binding in block.bindings]
    return tuple(
        Kernel(
            name=binding.value.args[0].name_hint,
            nodes=sources,
            range=tuple(map(int, function.attrs.get(RANGE, [1]))),
            bytes=_bytes(binding.value.args[1].ty) + _bytes(binding.var.ty),
            rule=str(function.attrs[RULE]),
        )
        for binding, sources in zip(bindings, sources_of(bindings), strict=True)
        if (function := called_function(mod, binding.value)) is not None
    )


def _bytes(ty: ir.Type) -> int:
    if isinstance(ty, ir.TupleType):
        return sum(map(_bytes, ty.fields))
    if isinstance(ty, relax.TensorType) and isinstance(ty.shape, relax.ShapeExpr):
        size = product(map(Symbols().size, ty.shape.values)).estimate()
        return size * tvm.DataType(str(ty.dtype)).itemsize
    return 0
