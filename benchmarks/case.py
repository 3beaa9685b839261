"""One model with its inputs, and how its outputs are checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Case:
    """`moved_bytes` is the size of the inputs, constants and outputs, where that is a floor."""

    name: str
    path: Path
    inputs: dict[str, np.ndarray]
    moved_bytes: int = 0


def case_of(name: str, model: onnx.ModelProto, directory: Path) -> Case:
    """Save a graph of static shapes in `directory`, and give it seeded inputs."""
    path = directory / f"{name}.onnx"
    onnx.save(model, path)
    generator = np.random.default_rng(0)
    graph = model.graph
    inputs = {value.name: _random_input(value, generator) for value in graph.input}
    moved_bytes = (
        sum(array.nbytes for array in inputs.values())
        + sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in graph.initializer)
        + sum(int(np.prod(_shape(value))) * _dtype(value).itemsize for value in graph.output)
    )
    return Case(name, path, inputs, moved_bytes)


def parse_graph(text: str) -> onnx.ModelProto:
    return onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 18]>\n' + text)


def _shape(value: onnx.ValueInfoProto) -> list[int]:
    return [dimension.dim_value for dimension in value.type.tensor_type.shape.dim]


def _dtype(value: onnx.ValueInfoProto) -> np.dtype:
    return onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def _random_input(value: onnx.ValueInfoProto, generator: np.random.Generator) -> np.ndarray:
    shape, dtype = _shape(value), _dtype(value)
    if dtype.kind == "b":
        return np.asarray(generator.random(shape) < 0.8)
    if dtype.kind in "iu":
        # Bytes are pixels. Wider integers may be indices, for which 0 and 1 are always valid.
        return generator.integers(0, 256 if dtype.itemsize == 1 else 2, shape).astype(dtype)
    if value.name.startswith("pos_"):
        return generator.uniform(0.1, 1, shape).astype(dtype)
    return generator.standard_normal(shape, np.float32).astype(dtype)


def relative_error(outputs: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The worst output's largest difference, as a share of its largest magnitude."""
    if len(outputs) != len(expected):
        return np.inf
    return max(map(_relative_error, outputs, expected))


def _relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return np.inf
    inexact = np.isfinite(expected) & (expected.dtype.kind == "f")
    if not np.array_equal(actual[~inexact], expected[~inexact], equal_nan=True):
        return np.inf
    if not inexact.any():
        return 0.0
    difference = float(np.abs(actual[inexact] - expected[inexact]).max())
    scale = float(np.abs(expected[inexact]).max()) or 1.0
    return difference / scale if np.isfinite(difference) else np.inf
