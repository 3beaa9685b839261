"""`compile`, and the model that it returns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tvm_ext.control import Runner, is_one_stage
from tvm_ext.errors import Error
from tvm_ext.frontend import Graph, load_graph
from tvm_ext.frontend.draws import DRAW, Draws
from tvm_ext.frontend.reading import Source
from tvm_ext.runtime.inputs import Feeder, as_shape, bind_dimensions, check_names
from tvm_ext.runtime.program import Program
from tvm_ext.runtime.threads import physical_cores
from tvm_ext.signature import Kernel, TensorSpec
from tvm_ext.stage import Stage
from tvm_ext.target import TargetLike, is_cpu, missing_here, resolve_target

MAX_THREADS = 1024


def compile(
    source: Source,
    target: TargetLike = "llvm",
    shapes: Mapping[str, Sequence[int]] | None = None,
    threads: int | None = None,
) -> "Model":
    """Compile an ONNX model: a path, bytes or a ModelProto.

    `shapes` pins dynamic dimensions by input name; those that are left stay symbolic. `threads`
    defaults to the physical cores that the process may use.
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
        hidden = (DRAW,) if DRAW in graph.inputs else ()
        self._draws = [Draws() for _ in hidden]
        graph = replace(graph, inputs=tuple(spec for spec in graph.inputs if spec != DRAW))
        check_names(shapes, graph.inputs, " in shapes")
        pinned = {name: as_shape(name, shape) for name, shape in shapes.items()}
        sizes = bind_dimensions(graph.inputs, pinned)
        self._inputs = tuple(
            replace(spec, shape=pinned[spec.name]) if spec.name in pinned else _bound(spec, sizes)
            for spec in graph.inputs
        )
        self._outputs = tuple(_bound(spec, sizes) for spec in graph.outputs)
        self._feed = Feeder(self._inputs, on_gpu=not is_cpu(target))
        self._output_names = [spec.name for spec in graph.outputs]
        self._missing = missing_here(target)
        graph = replace(graph, inputs=self._inputs + hidden)
        self._stage = (Stage if is_one_stage(graph) else Runner)(graph, target, threads)
        if isinstance(self._stage, Stage) and self._stage.latest:
            self._outputs = self._stage.latest.outputs

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each input. A dynamic dimension is its name, or None."""
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._outputs

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """The launches, in order. With graph breaks, those of each stage compiled so far."""
        return tuple(kernel for program in self._compiled("kernels") for kernel in program.kernels)

    def source(self) -> str:
        """The generated CUDA C, or LLVM IR."""
        return "".join(program.source() for program in self._compiled("source()"))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, in the graph's order. Several threads may call it at once.

        They are NumPy arrays, unless an input is on the GPU: then they are DLPack tensors there.
        """
        if self._missing:
            raise Error(self._missing)
        arrays = self._feed(inputs)
        arrays += map(next, self._draws)
        return dict(zip(self._output_names, self._stage.run(arrays), strict=True))

    def _compiled(self, wanted: str) -> list[Program]:
        if isinstance(self._stage, Runner):
            programs = list(self._stage.programs())
        else:
            programs = [self._stage.latest] if self._stage.latest else []
        if not programs:
            raise Error(
                f"{wanted} is not known yet, since the model is compiled for the inputs that it is "
                "given: pin every dynamic dimension with `shapes`, or run it once"
            )
        return programs


def _bound(spec: TensorSpec, sizes: Mapping[str, int]) -> TensorSpec:
    if spec.shape is None:
        return spec
    return replace(
        spec, shape=tuple(sizes.get(x, x) if isinstance(x, str) else x for x in spec.shape)
    )
