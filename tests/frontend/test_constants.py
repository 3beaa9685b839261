"""Every form of Constant, and outputs that a model leaves out."""

import numpy as np
from frontend.batches import case, check_all
from onnx import helper, numpy_helper

import tvm_ext
from support import DEVICE, normal, parse, reference


def test_every_form_of_constant():
    def sparse(indices):
        parts = map(numpy_helper.from_array, (np.float32([5, 6]), np.int64(indices)))
        return helper.make_sparse_tensor(*parts, [2, 2])

    half, dense = np.float16([[1.5]]), np.float32([[0, 5], [6, 0]])
    forms = [
        ("value", numpy_helper.from_array(half), half),
        ("value_float", 0.25, np.float32(0.25)),
        ("value_floats", [1.0, -2.0], np.float32([1, -2])),
        ("value_int", 2**40, np.int64(2**40)),
        ("value_ints", [3, -4], np.int64([3, -4])),
        ("sparse_value", sparse([1, 2]), dense),
        ("sparse_value", sparse([[0, 1], [1, 0]]), dense),
    ]
    check_all([case("Constant", **{form: value}).giving(want) for form, value, want in forms])


def test_an_earlier_output_may_be_left_out():
    text = """g (float[2,1,2] x, float[1,2,2] w, float[2] s) => (float[1,1,2] h, float[2,1,1] r) {
        "", h = RNN<hidden_size = 2>(x, w, w)
        y, "", r = LayerNormalization(x, s)
    }"""
    inputs = {"x": normal(2, 1, 2), "w": normal(1, 2, 2), "s": normal(2)}
    outputs = tvm_ext.compile(parse(text), DEVICE).run(inputs)
    for got, want in zip(outputs.values(), reference(parse(text), inputs), strict=True):
        np.testing.assert_allclose(got, want, 1e-5, strict=True)
