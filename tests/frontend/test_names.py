"""Whatever a model calls its parts, the generated code does not show it."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import tvm_ext
from support import DEVICE

NAMES = [
    '"); MARK_quote(); //',
    "*/ MARK_comment /*\n#include <MARK>\n",
    "MARK %s %n {0} \\",
    "MARK_名前 é\u202e",
    "MARK" * 300,
    "main",
    "float",
    "threadIdx",
    "0",
]


def odd_model(batch):
    """Every name serves a node, and a value or a dimension. The gather checks its index."""
    data, index, table, rows, total, result, size, *_ = NAMES
    values = [data, *NAMES[6:], rows]
    nodes = [helper.make_node("Gather", [table, index], [total], name=NAMES[0])]
    nodes += [
        helper.make_node("Neg", [source], [target], name=name)
        for source, target, name in zip(values, values[1:], NAMES[1:], strict=False)
    ]
    nodes.append(helper.make_node("Add", [rows, total], [result], name=NAMES[5]))
    shape = [batch or data + size, 2]
    inputs = [
        helper.make_tensor_value_info(data, TensorProto.FLOAT, shape),
        helper.make_tensor_value_info(index, TensorProto.INT64, [1]),
    ]
    outputs = [helper.make_tensor_value_info(result, TensorProto.FLOAT, shape)]
    weights = [numpy_helper.from_array(np.float32([[1, 2], [3, 4]]), table)]
    graph = helper.make_graph(nodes, NAMES[1], inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


@pytest.mark.parametrize("batch", [3, None])
def test_odd_names_run_and_are_reported(batch):
    model, x = tvm_ext.compile(odd_model(batch), DEVICE), np.ones((3, 2), "f4")
    outputs = model.run({NAMES[0]: x, NAMES[1]: [1]})
    np.testing.assert_array_equal(outputs[NAMES[5]], x + np.float32([3, 4]))
    with pytest.raises(tvm_ext.Error, match=r"MARK_quote.*index 2 is out of range"):
        model.run({NAMES[0]: x, NAMES[1]: [2]})


@pytest.mark.parametrize("target", ["llvm", "cuda"])
def test_names_reach_code_only_as_escaped_data(target):
    source = tvm_ext.compile(odd_model(None), target).source()
    lines = [line for line in source.splitlines() if "MARK" in line]
    # LLVM holds the message about the index as bytes, in which it writes a quote as \22.
    assert source and (target == "llvm" or not lines)
    for line in lines:
        assert line.count('"') == 2 and " constant " in line.partition('c"')[0]
