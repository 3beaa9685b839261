"""A graph without control flow, and the programs that have been compiled for it."""

import logging
import operator
import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tvm

from tvm_ext.build import build
from tvm_ext.errors import Error
from tvm_ext.frontend import Graph
from tvm_ext.frontend.tracing import UndecidedError
from tvm_ext.runtime.inputs import Shape, bind_dimensions
from tvm_ext.runtime.program import Program
from tvm_ext.shape_guards import Guards
from tvm_ext.target import missing_here

MAX_PROGRAMS = 8
"""The programs that a stage keeps; the one that was compiled first goes first."""
_MAX_REMEMBERED_SHAPES = 4096

_shape = operator.attrgetter("shape")
_log = logging.getLogger("tvm_ext")


class Compiled(NamedTuple):
    """A program, and the inputs that it serves."""

    program: Program
    guards: Guards
    values: tuple[bytes, ...]
    """The contents of the inputs that decide a shape."""


class Stage:
    def __init__(self, graph: Graph, target: tvm.target.Target, threads: int) -> None:
        """Compiles now if it can, and otherwise when it is run."""
        self._inputs, self._target, self._threads = graph.inputs, target, threads
        self._graph: Graph | None = graph
        self._frozen = [n for n, spec in enumerate(graph.inputs) if spec.name in graph.shape_inputs]
        self.compiled: list[Compiled] = []
        self._by_inputs: dict[Hashable, Program] = {}
        self._compiling = threading.Lock()
        self.latest: Program | None = None
        """The program of the latest run, or the one that was compiled ahead."""
        self._is_dynamic = not all(_is_static(spec.shape) for spec in self._inputs)
        if self._frozen:
            return
        try:
            self.latest = self._build(None, {})
        except (UndecidedError, Error) as reason:
            if not self._is_dynamic:
                raise
            _log.info("compiling is left to the first run: %s", reason)
        if not self._is_dynamic:
            self._graph = None  # the program holds the weights now

    def run(self, arrays: list[Any]) -> list[Any]:
        """`arrays` have the inputs' dtypes, and are laid out as a Feeder leaves them."""
        for position in self._frozen:
            if not isinstance(arrays[position], np.ndarray):
                arrays[position] = arrays[position].numpy()
        key = (*map(_shape, arrays), *(arrays[position].tobytes() for position in self._frozen))
        program = self.latest = self._by_inputs.get(key) or self._find(key, arrays)
        return program.run(arrays, self._threads)

    def _find(self, key: Hashable, arrays: list[np.ndarray]) -> Program:
        names = [spec.name for spec in self._inputs]
        shapes = {name: tuple(array.shape) for name, array in zip(names, arrays, strict=True)}
        bind_dimensions(self._inputs, shapes)
        values = {names[position]: arrays[position].copy() for position in self._frozen}
        wanted, contents = list(shapes.values()), _contents(values)
        with self._compiling:
            found = (x for x in self.compiled if x.values == contents and x.guards.admit(wanted))
            compiled = next(found, None)
            program = compiled.program if compiled else self._build_for(shapes, values)
            if len(self._by_inputs) >= _MAX_REMEMBERED_SHAPES:
                self._by_inputs = {}
            self._by_inputs[key] = program
        return program

    def _build_for(self, shapes: Mapping[str, Shape], values: dict[str, np.ndarray]) -> Program:
        if self._is_dynamic:
            try:
                return self._build(shapes, values)
            except Error as reason:
                # With plain numbers it either compiles, or fails with the sizes in its message.
                _log.info("the program is bound to the shapes %s: %s", shapes, reason)
        return self._build(shapes, values, dynamic=False)

    def _build(
        self,
        shapes: Mapping[str, Shape] | None,
        values: dict[str, np.ndarray],
        dynamic: bool = True,
    ) -> Program:
        assert self._graph is not None
        guards, program = build(self._graph, shapes, values, self._target, dynamic)
        if not missing_here(self._target):
            program.load()
        if len(self.compiled) >= MAX_PROGRAMS:
            del self.compiled[0]
            self._by_inputs = {}
        self.compiled.append(Compiled(program, guards, _contents(values)))
        return program


def _contents(values: Mapping[str, np.ndarray]) -> tuple[bytes, ...]:
    return tuple(array.tobytes() for array in values.values())


def _is_static(shape: Sequence[Any] | None) -> bool:
    return shape is not None and all(isinstance(size, int) for size in shape)
