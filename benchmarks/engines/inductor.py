"""PyTorch's Inductor (`torch.compile`) on a replay of the graph."""

import onnx
import torch
import torch._inductor.compile_fx
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.case import Case
from benchmarks.engines import Prepared
from benchmarks.replay.graph import replay
from benchmarks.replay.library import Array
from benchmarks.replay.pytorch import Torch


def prepare(case: Case, threads: int) -> Prepared:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.compiler.reset()
    model = onnx.load(case.path)
    inputs = [case.inputs[value.name] for value in model.graph.input]

    def forward(tensors: list[Array]) -> list[Array]:
        # Otherwise a final transpose would be returned as a view, with its work left undone.
        return [output.contiguous() for output in replay(model, Torch(), tensors)]

    # Traced first, so that torch.compile sees tensor operations and none of the replay's Python.
    traced = make_fx(forward)([torch.from_numpy(array) for array in inputs])
    compiled = torch.compile(traced, fullgraph=True, dynamic=False)
    return Prepared(
        lambda: [output.numpy() for output in compiled(list(map(torch.from_numpy, inputs)))]
    )
