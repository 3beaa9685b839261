"""Relax's and ONNX's own operators, under the pipeline."""

import numpy as np
import pytest
from numpy import inf, nan
from tvm import ir, relax, te, tirx

import tvm_ext
from support import DEVICE, build, const, evaluate, module, normal, parse, ulps
from tvm_ext import passes, relay_ops

# What each Relax operator means, from its documentation.
TWINS = {
    "add": "elementwise_add",
    "multiply": "elementwise_mul",
    "maximum": "max",
    "minimum": "min",
    "power": "pow",
    "floor_mod": "mod",
    "mod": "fmod",
    "greater": "greater_than",
    "less": "less_than",
}
SAME_NAME = ["subtract", "divide", "floor_divide", "atan2", "log_add_exp", "equal", "not_equal"]
SAME_NAME += ["greater_equal", "less_equal", "left_shift", "right_shift", "where", "broadcast_to"]
SAME_NAME += [f"{kind}_{op}" for kind in ("bitwise", "logical") for op in ("and", "or", "xor")]
TWINS |= {name: name for name in SAME_NAME}
SPECIAL = np.resize(np.float32([nan, inf, -inf, 0, -0.0, 2, -3]), 37)


def assert_same(got, want):
    """Equal, down to NaN and the signs of zeros."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert not ulps(got, want.astype("f8")).any(), (got, want)


@pytest.mark.usefixtures("scratch_table")
@pytest.mark.parametrize(("stock", "name"), TWINS.items())
def test_a_relax_operator_uses_the_strategies_of_its_twin(stock, name):
    operator = relay_ops.TABLE[name]
    x = np.ones(2, operator.dtypes[-1])

    def mine(*tensors):
        zero = tirx.const(0, operator.result or x.dtype.name)
        return te.compute(tensors[0].shape, lambda *at: zero, name="mine")

    def body(a):
        operands = {"where": (a < a, a, a), "broadcast_to": (a, (3, 2))}.get(stock, (a, a))
        return getattr(relax.op, stock)(*operands)

    relay_ops.register_implementation(name, mine)
    mod = module(body, x)
    legalized = passes.Legalize()(mod)
    assert 'block("mine")' in legalized.script()
    assert legalized["main"].ret_ty == mod["main"].ret_ty


def test_what_stock_tvm_gets_wrong():
    op = relax.op
    results = evaluate(
        lambda i, j, x, y: [
            *(op.divide(i, j), op.power(i, j), op.mod(i, j)),
            *(op.maximum(x, y), op.not_equal(x, y), op.floor_mod(x, y), op.log_add_exp(x, y)),
        ],
        *(np.int32([-7, 3]), np.int32([0, 17]), np.float32([1, 1e10]), np.float32([nan, 3])),
    )
    wanted = [[0, 0], [1, 3**17], [0, 3], [nan, 1e10], [True, True], [nan, 1], [nan, 1e10]]
    for got, want in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("zero", [lambda: const(0), lambda: tirx.const(0, "float32")])
def test_constant_zeros_follow_ieee(zero):
    op = relax.op
    results = evaluate(
        lambda a: [op.multiply(a, zero()), op.divide(zero(), a), op.divide(a, zero())], SPECIAL
    )
    with np.errstate(all="ignore"):
        for got, want in zip(results, [SPECIAL * 0, 0 / SPECIAL, SPECIAL / 0], strict=True):
            assert_same(got, want)


def test_two_constants():
    pairs = [(const(1), const(0)), (const(0), const(0)), (const(1, "int32"), const(0, "int32"))]
    results = evaluate(lambda _: [relay_ops.divide(*pair) for pair in pairs], SPECIAL)
    np.testing.assert_array_equal(results, [inf, nan, 0])


def test_a_size_as_an_operand():
    n = ir.Var("n", "int64")
    run = build(module(lambda a: relax.op.floor_divide(a, n - 2), ([n], "int64")))
    assert run(np.int64([5, 6]))[0].tolist() == [0, 0]
    assert run(np.int64([5, 6, -7, 8]))[0].tolist() == [2, 3, -4, 4]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_nan_survives_activations(dtype):
    op, x = relax.op, SPECIAL.astype(dtype)
    results = evaluate(
        lambda a: [op.nn.relu(a), op.clip(a, -1.0, 1.0), op.clip(a, -inf, 1.0), op.sign(a)], x
    )
    wanted = [np.maximum(x, 0), np.clip(x, -1, 1), np.minimum(x, 1), np.sign(x)]
    for got, want in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_nan_survives_reductions_from_every_position(axis):
    x = normal(72, 72) / 100 + 1
    x[range(70), range(70)] = nan
    x[70, :], x[:, 70] = -inf, -inf
    kinds = ["max", "min", "sum", "mean", "prod"]
    results = evaluate(lambda a: [getattr(relax.op, kind)(a, axis) for kind in kinds], x)
    for kind, got in zip(kinds, results, strict=True):
        np.testing.assert_allclose(got, getattr(np, kind)(x, axis), rtol=1e-5, strict=True)


def test_nan_and_zeros_in_onnx():
    nodes = {
        "Relu(x)": lambda x: np.maximum(x, 0),
        "Clip(x, zero, one)": lambda x: np.clip(x, 0, 1),
        "Sign(x)": np.sign,
        "Max(one, x, zero)": lambda x: np.maximum(x, 1),
        "Min(x, one)": lambda x: np.minimum(x, 1),
        "ReduceMax(x)": lambda x: x.max(keepdims=True),
        "ReduceMin(x)": lambda x: x.min(keepdims=True),
        "Mul(x, zero)": lambda x: x * 0,
        "Div(zero, x)": lambda x: 0 / x,
        "Div(x, zero)": lambda x: x / 0,
    }
    outputs = ", ".join(f"float[?] y{n}" for n in range(len(nodes)))
    body = "\n".join(f"y{n} = {node}" for n, node in enumerate(nodes))
    text = f"g (float[37] x) => ({outputs}) <float zero = {{0}}, float one = {{1}}> {{ {body} }}"
    results = tvm_ext.compile(parse(text), DEVICE).run({"x": SPECIAL})
    with np.errstate(all="ignore"):
        for (node, formula), got in zip(nodes.items(), results.values(), strict=True):
            np.testing.assert_array_equal(got, formula(SPECIAL), err_msg=node, strict=True)


@pytest.mark.usefixtures("scratch_table")
def test_an_onnx_node_of_opset_6_uses_its_axis_and_the_strategies():
    relay_ops.register_implementation("subtract", lambda x, y: y - x)
    text = "g (float[3, 3] x, float[3] y) => (float[3, 3] z) { z = Sub<broadcast=1, axis=0>(x, y) }"
    x, y = normal(3, 3), normal(3)
    got = tvm_ext.compile(parse(text, opset=6), DEVICE).run({"x": x, "y": y})["z"]
    np.testing.assert_array_equal(got, y[:, None] - x)
