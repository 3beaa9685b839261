"""Runs a model that has graph breaks, as `Stage` runs one that has none."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tvm

from tvm_ext.control.cuts import needs_the_host
from tvm_ext.control.plan import Plan
from tvm_ext.control.values import Type, Value, dtype_of, on_host
from tvm_ext.errors import Error
from tvm_ext.frontend import Graph
from tvm_ext.runtime import gpu
from tvm_ext.runtime.inputs import bind_dimensions
from tvm_ext.runtime.program import Program
from tvm_ext.target import is_cpu


def is_one_stage(graph: Graph) -> bool:
    return not needs_the_host(graph.body)


class Runner:
    def __init__(self, graph: Graph, target: tvm.target.Target, threads: int) -> None:
        """Compiles now each stage whose input shapes follow from the graph's."""
        self._inputs, self._outputs = graph.inputs, graph.outputs
        self._on_gpu = not is_cpu(target)
        self._plan = Plan(graph.body, target, threads)
        self._plan.prepare([Type(spec.dtype, spec.shape) for spec in graph.inputs])

    def programs(self) -> Iterator[Program]:
        return self._plan.programs()

    def run(self, arrays: list[Any]) -> list[Any]:
        pairs = list(zip(self._inputs, arrays, strict=True))
        bind_dimensions(self._inputs, {spec.name: tuple(array.shape) for spec, array in pairs})
        values = [Value(array, spec.shape or (None,) * len(array.shape)) for spec, array in pairs]
        results = [array for array, _ in self._plan.run(values)]
        for spec, array in zip(self._outputs, results, strict=True):
            if dtype_of(array) != spec.dtype:
                raise Error(
                    f"invalid graph: output {spec.name!r} is declared as {spec.dtype} "
                    f"but computed as {dtype_of(array)}"
                )
        if self._on_gpu and not all(isinstance(array, np.ndarray) for array in arrays):
            return gpu.upload(results)
        return list(map(on_host, results))
