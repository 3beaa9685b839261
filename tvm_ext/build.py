"""Builds an ONNX graph, at given shapes, into a program."""

import threading
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import tvm
from tvm import ir, relax, transform

from tvm_ext.errors import Error, first_line
from tvm_ext.frontend import Graph, to_relax
from tvm_ext.pipeline import kernel_passes, lowering_passes
from tvm_ext.records import kernels_of
from tvm_ext.runtime.program import RELEASE, Program
from tvm_ext.target import is_cpu

# Our kernels share their subexpressions already. The VM checks the inputs, so each kernel need not
# check its arguments, which is most of the code of one that has many.
_CONFIG = {"tirx.disable_cse_tir": True, "tirx.disable_assert": True}
_building = threading.Lock()  # TVM's block builders keep one stack for all threads


def build(
    graph: Graph,
    shapes: Mapping[str, tuple[int, ...]],
    values: Mapping[str, np.ndarray],
    target: tvm.target.Target,
) -> Program:
    outer = transform.PassContext.current()
    context = transform.PassContext(
        opt_level=outer.opt_level, instruments=outer.instruments, config={**_CONFIG, **outer.config}
    )
    with _building:
        mod = to_relax(graph, shapes, values)
        types = mod["main"].ret_ty.fields
        try:
            with target, context:
                mod = transform.Sequential(kernel_passes(target))(mod)
                kernels = kernels_of(mod)
                mod[RELEASE] = _function_of_nothing(RELEASE)
                mod = transform.Sequential(lowering_passes())(mod)
                executable = relax.build(mod, target, relax_pipeline=None)
        except (RuntimeError, TypeError, ValueError) as error:
            raise Error(f"TVM cannot compile the model: {first_line(error)}") from error
    inputs = tuple(replace(spec, shape=shapes[spec.name]) for spec in graph.inputs)
    outputs = tuple(
        replace(spec, shape=_static_shape(ty) if _static_shape(ty) is not None else spec.shape)
        for spec, ty in zip(graph.outputs, types, strict=True)
    )
    return Program(executable, inputs, outputs, kernels, on_gpu=not is_cpu(target))


def _function_of_nothing(name: str) -> relax.Function:
    builder = relax.BlockBuilder()
    with builder.function(name, []):
        builder.emit_func_output(ir.Tuple([]))
    return builder.get()[name]


def _static_shape(ty: relax.TensorType) -> tuple[int, ...] | None:
    if not isinstance(ty.shape, relax.ShapeExpr):
        return None
    sizes = tuple(getattr(size, "value", None) for size in ty.shape.values)
    return None if None in sizes else sizes  # type: ignore[return-value]
