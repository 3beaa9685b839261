"""ONNX's backend interface."""

import numpy as np
import pytest
from onnx import helper

from support import DEVICE, normal, parse
from tvm_ext import Error, backend

ON = "CUDA" if DEVICE == "cuda" else "CPU"
MODEL = parse("""g (float[2,3] a, float[3] b, float[1] one) => (float[2,3] sum, float[2,3] "a/b")
    <float[1] one = {1}> { d = Sub(a, b)  sum = Add(d, one)  "a/b" = Div(a, b) }""")
A, B = normal(2, 3), normal(3)


@pytest.fixture(scope="module")
def prepared():
    return backend.prepare(MODEL, ON)


@pytest.mark.parametrize("inputs", [[A, B], (A, B), {"b": B, "a": A}], ids=type)
def test_outputs_by_position_and_by_name(prepared, inputs):
    outputs = prepared.run(inputs)
    np.testing.assert_allclose(outputs, [A - B + 1, A / B], rtol=1e-6)
    assert outputs["sum"] is outputs[0] and outputs["a/b"] is outputs[1]


def test_the_wrong_number_of_inputs(prepared):
    with pytest.raises(Error, match=r"takes 2 inputs \['a', 'b'\], given 1"):
        prepared.run([A])


def test_run_model_takes_an_only_input_bare():
    [y] = backend.run_model(parse("g (float[n,3] x) => (float[n,3] y) { y = Neg(x) }"), A, ON)
    np.testing.assert_array_equal(y, -A, strict=True)


def test_run_node_with_an_omitted_operand():
    node = helper.make_node("Clip", ["x", "", "high"], ["y"])
    [y] = backend.run_node(node, [A, np.float32(0.25)], ON)
    np.testing.assert_array_equal(y, np.minimum(A, 0.25), strict=True)


def test_run_node_in_an_old_opset():
    node = helper.make_node("ReduceMax", ["x"], ["y"], axes=[0], keepdims=0)
    [y] = backend.run_node(node, [A], ON, opset_version=11)
    np.testing.assert_array_equal(y, A.max(0), strict=True)


def test_run_node_with_too_few_inputs():
    with pytest.raises(Error, match="given 1"):
        backend.run_node(helper.make_node("Add", ["a", "b"], ["y"]), [A], ON)


def test_devices():
    assert backend.supports_device("CPU") and backend.is_compatible(MODEL, "CPU:0")
    assert not backend.supports_device("TPU") and not backend.is_compatible(MODEL, "TPU")
    with pytest.raises(Error, match="'TPU' is not supported"):
        backend.prepare(MODEL, "TPU")
