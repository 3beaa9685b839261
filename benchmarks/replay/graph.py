"""The walk over a graph."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from benchmarks.replay import elementwise, movement, reductions
from benchmarks.replay.library import Array, Library
from benchmarks.replay.node import Node

OPERATORS = elementwise.OPERATORS | movement.OPERATORS | reductions.OPERATORS


def replay(model: onnx.ModelProto, library: Library, inputs: Sequence[Array]) -> list[Array]:
    """The graph's outputs. Nodes with known operands are folded; Softmax is opset 13's."""
    graph = model.graph
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    values.update(zip((value.name for value in graph.input), inputs, strict=True))
    for node in graph.node:
        operands = {name: values[name] for name in node.input if name}
        if all(isinstance(operand, np.ndarray) for operand in operands.values()):
            result = _fold(node, operands, opsets)
        elif node.op_type in OPERATORS:
            result = OPERATORS[node.op_type](Node(node, values, library))
        else:
            raise NotImplementedError(f"the replay has no {node.op_type}")
        results = result if isinstance(result, list) else [result]
        values.update(zip(node.output, results, strict=False))
    outputs = [values[value.name] for value in graph.output]
    return [library.constant(each) if isinstance(each, np.ndarray) else each for each in outputs]


def _fold(
    node: onnx.NodeProto, operands: dict[str, np.ndarray], opsets: dict[str, int]
) -> list[np.ndarray]:
    # Given a bare node, the evaluator would take it for the latest opset's.
    inputs, outputs = (
        list(map(onnx.helper.make_empty_tensor_value_info, names))
        for names in (operands, node.output)
    )
    graph = onnx.helper.make_graph([node], "fold", inputs, outputs)
    return list(map(np.asarray, ReferenceEvaluator(graph, opsets=opsets).run(None, operands)))
