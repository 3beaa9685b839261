"""`compile`, and the model that it returns."""

import operator
import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tvm_ext.build import build
from tvm_ext.errors import Error
from tvm_ext.frontend import Graph, load_graph
from tvm_ext.frontend.reading import Source
from tvm_ext.runtime.inputs import Feeder, Shape, as_shape, bind_dimensions, check_names
from tvm_ext.runtime.program import Program
from tvm_ext.runtime.threads import physical_cores
from tvm_ext.signature import Kernel, TensorSpec
from tvm_ext.target import TargetLike, is_cpu, missing_here, resolve_target

MAX_PROGRAMS = 8
"""Compiled shapes that a model keeps; the one that was compiled first goes first."""
MAX_THREADS = 1024


def compile(
    source: Source,
    target: TargetLike = "llvm",
    shapes: Mapping[str, Sequence[int]] | None = None,
    threads: int | None = None,
) -> "Model":
    """Compile an ONNX model: a path, bytes or a ModelProto.

    `shapes` pins dynamic dimensions by input name. If any are left, the model is compiled by `run`,
    once for each set of shapes. `threads` defaults to the physical cores that the process may use.
    """
    if threads is None:
        threads = physical_cores()
    if not isinstance(threads, int | np.integer) or not 1 <= threads <= MAX_THREADS:
        raise Error(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
    if not isinstance(shapes, Mapping | None):
        raise Error(f"shapes must map input names to shapes, but is a {type(shapes).__name__}")
    resolved = resolve_target(target)
    return Model(load_graph(source), resolved, shapes or {}, int(threads))


class Model:
    """A compiled model. Make one with `compile`."""

    def __init__(
        self, graph: Graph, target: Any, shapes: Mapping[str, Sequence[int]], threads: int
    ) -> None:
        check_names(shapes, graph.inputs, " in shapes")
        pinned = {name: as_shape(name, shape) for name, shape in shapes.items()}
        sizes = bind_dimensions(graph.inputs, pinned)
        self._inputs = tuple(
            replace(spec, shape=pinned[spec.name]) if spec.name in pinned else _bound(spec, sizes)
            for spec in graph.inputs
        )
        self._outputs = tuple(_bound(spec, sizes) for spec in graph.outputs)
        self._graph: Graph | None = graph
        self._target, self._threads = target, threads
        self._feed = Feeder(self._inputs, on_gpu=not is_cpu(target))
        self._output_names = [spec.name for spec in graph.outputs]
        self._frozen = [n for n, spec in enumerate(graph.inputs) if spec.name in graph.shape_inputs]
        self._programs: dict[Hashable, Program] = {}
        self._latest: Program | None = None
        self._compiling = threading.Lock()
        self._missing = missing_here(target)
        known = [spec.shape for spec in self._inputs if _is_static(spec)]
        if len(known) == len(self._inputs) and not self._frozen:
            self._latest = self._build(tuple(known), known, {})
            self._outputs = self._latest.outputs
            self._graph = None  # the program holds the weights now

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each input. A dynamic dimension is its name, or None."""
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._outputs

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """The launches, in order. With dynamic dimensions, those of the latest run."""
        return self._compiled("kernels").kernels

    def source(self) -> str:
        """The generated CUDA C, or LLVM IR."""
        return self._compiled("source()").source()

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, in the graph's order. Several threads may call it at once.

        They are NumPy arrays, unless an input is on the GPU: then they are DLPack tensors there.
        """
        if self._missing:
            raise Error(self._missing)
        arrays = self._feed(inputs)
        for position in self._frozen:
            if not isinstance(arrays[position], np.ndarray):
                arrays[position] = arrays[position].numpy()
        key = (*map(_shape, arrays), *(arrays[position].tobytes() for position in self._frozen))
        program = self._latest = self._programs.get(key) or self._specialise(key, arrays)
        return dict(zip(self._output_names, program.run(arrays, self._threads), strict=True))

    def _compiled(self, wanted: str) -> Program:
        if self._latest is None:
            raise Error(
                f"{wanted} is not known yet, since the model is compiled for the inputs that it is "
                "given: pin every dynamic dimension with `shapes`, or run it once"
            )
        return self._latest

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
        if not self._missing:
            program.load()
        if len(self._programs) >= MAX_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        self._programs[key] = program
        return program


_shape = operator.attrgetter("shape")


def _is_static(spec: TensorSpec) -> bool:
    return spec.shape is not None and all(isinstance(size, int) for size in spec.shape)


def _bound(spec: TensorSpec, sizes: Mapping[str, int]) -> TensorSpec:
    if spec.shape is None:
        return spec
    return replace(
        spec, shape=tuple(sizes.get(x, x) if isinstance(x, str) else x for x in spec.shape)
    )
