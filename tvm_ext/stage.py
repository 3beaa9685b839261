"""A graph without control flow, and the programs that have been compiled for it."""

import operator
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tvm

from tvm_ext.build import build
from tvm_ext.frontend import Graph
from tvm_ext.runtime.inputs import Shape, bind_dimensions
from tvm_ext.runtime.program import Program
from tvm_ext.target import missing_here

MAX_PROGRAMS = 8
"""The programs that a stage keeps; the one that was compiled first goes first."""

_shape = operator.attrgetter("shape")


class Stage:
    def __init__(self, graph: Graph, target: tvm.target.Target, threads: int) -> None:
        """Compiles now if it can, and otherwise when it is run."""
        self._inputs, self._target, self._threads = graph.inputs, target, threads
        self._graph: Graph | None = graph
        self._frozen = [n for n, spec in enumerate(graph.inputs) if spec.name in graph.shape_inputs]
        self._programs: dict[Hashable, Program] = {}
        self._compiling = threading.Lock()
        self.latest: Program | None = None
        """The program of the latest run, or the one that was compiled ahead."""
        known = [spec.shape for spec in self._inputs if _is_static(spec.shape)]
        if len(known) == len(self._inputs) and not self._frozen:
            self.latest = self._build(tuple(known), known, {})
            self._graph = None  # the program holds the weights now

    def run(self, arrays: list[Any]) -> list[Any]:
        """`arrays` have the inputs' dtypes, and are laid out as a Feeder leaves them."""
        for position in self._frozen:
            if not isinstance(arrays[position], np.ndarray):
                arrays[position] = arrays[position].numpy()
        key = (*map(_shape, arrays), *(arrays[position].tobytes() for position in self._frozen))
        program = self.latest = self._programs.get(key) or self._specialise(key, arrays)
        return program.run(arrays, self._threads)

    def _specialise(self, key: Hashable, arrays: list[np.ndarray]) -> Program:
        names = [spec.name for spec in self._inputs]
        shapes = [array.shape for array in arrays]
        bind_dimensions(self._inputs, dict(zip(names, shapes, strict=True)))
        values = {names[position]: arrays[position].copy() for position in self._frozen}
        with self._compiling:
            return self._programs.get(key) or self._build(key, shapes, values)

    def _build(
        self, key: Hashable, shapes: Sequence[Any], values: dict[str, np.ndarray]
    ) -> Program:
        assert self._graph is not None
        named: dict[str, Shape] = dict(zip((x.name for x in self._inputs), shapes, strict=True))
        program = build(self._graph, named, values, self._target)
        if not missing_here(self._target):
            program.load()
        if len(self._programs) >= MAX_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        self._programs[key] = program
        return program


def _is_static(shape: Sequence[Any] | None) -> bool:
    return shape is not None and all(isinstance(size, int) for size in shape)
