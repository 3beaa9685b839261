"""TVM as installed: its ONNX importer, then `tvm.compile` with the defaults."""

import os

import numpy as np
import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

from benchmarks.case import Case
from benchmarks.engines import Prepared


def prepare(case: Case, threads: int) -> Prepared:
    os.environ["TVM_NUM_THREADS"] = str(threads)
    model = onnx.load(case.path)
    module = from_onnx(model, {name: list(array.shape) for name, array in case.inputs.items()})
    main = relax.VirtualMachine(tvm.compile(module, tvm.target.Target("llvm")), tvm.cpu())["main"]
    inputs = [case.inputs[value.name] for value in model.graph.input]
    has_one_output = len(model.graph.output) == 1

    def run() -> list[np.ndarray]:
        result = main(*map(tvm.runtime.tensor, inputs))
        return [np.from_dlpack(tensor) for tensor in ([result] if has_one_output else result)]

    return Prepared(run)
