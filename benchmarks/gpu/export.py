"""A graph in the form that each engine runs without TVM's compiler or onnx."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch
import tvm
from torch.fx.experimental.proxy_tensor import make_fx
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

from benchmarks.case import layouts
from benchmarks.replay.graph import replay
from benchmarks.replay.library import Array
from benchmarks.replay.pytorch import Torch
from tvm_ext.build import build
from tvm_ext.frontend import load_graph

# Only CUDA C is made here, for nvcc to compile for the GPU that it finds. The host is any CPU of
# this kind.
_GPU = {
    "kind": "cuda",
    "arch": "sm_80",
    "max_threads_per_block": 1024,
    "max_shared_memory_per_block": 48 << 10,
}


def _target() -> tvm.target.Target:
    return tvm.target.Target(_GPU, host="llvm")


def ours(model: onnx.ModelProto, library: Path) -> int:
    """What `tvm_ext.compile` builds. Returns the number of launches."""
    shapes = {name: tuple(shape) for name, (shape, _) in layouts(model.graph.input).items()}
    _, program = build(load_graph(model), shapes, {}, _target(), dynamic=False)
    program.executable.export_library(str(library))
    return len(program.kernels)


def stock(model: onnx.ModelProto, library: Path) -> None:
    """TVM's importer and its default pipeline for CUDA, which fuses and applies dlight."""
    pipeline = relax.get_default_pipeline(_target())
    tvm.compile(from_onnx(model), _target(), relax_pipeline=pipeline).export_library(str(library))


def _placeholder(shape: list[int], dtype: str) -> Array:
    return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")


class _Traced(Torch):
    """Tensors have no contents, and `supply` stands in for each constant that is not a scalar."""

    def __init__(self, supply: Callable[[np.ndarray], Array]) -> None:
        self._supply = supply

    def constant(self, array: np.ndarray) -> Array:
        if array.size != 1:
            return self._supply(array)
        dtype = getattr(torch, array.dtype.name)
        return torch.full(array.shape, array.item(), dtype=dtype, device="meta")


def pytorch(model: onnx.ModelProto, code: Path, constants: Path) -> None:
    """Python for `forward(None, *inputs, *constants)`, which makes its tensors on `DEVICE`."""
    inputs = [_placeholder(*layout) for layout in layouts(model.graph.input).values()]
    arrays, lifted = [], []

    def collect(array: np.ndarray) -> Array:
        arrays.append(array)
        lifted.append(_placeholder(list(array.shape), array.dtype.name))
        return lifted[-1]

    def forward(tensors: list[Array]) -> list[Array]:
        rest = iter(tensors[len(inputs) :])
        outputs = replay(model, _Traced(lambda _: next(rest)), tensors[: len(inputs)])
        # Otherwise a final transpose would be returned as a view, with its work left undone.
        return [output.contiguous() for output in outputs]

    replay(model, _Traced(collect), inputs)
    graph = make_fx(forward)([*inputs, *lifted]).graph
    graph.eliminate_dead_code()
    graph.set_codegen(torch.fx.graph.CodeGen())  # plain arguments, not a tree of them
    text = graph.python_code("self").src.replace("device(type='meta')", "DEVICE")
    code.write_text(f"from math import inf, nan\n\nimport torch\n{text}", encoding="utf-8")
    np.savez(constants, *arrays)
