"""Elementwise operators, reductions and normalisations, as kernels and folded."""

import numpy as np
import pytest

NAN, INF = np.nan, np.inf
AWKWARD = np.array([0, -0.0, 1e-6, -1e-6, 0.7, -0.7, 3, -3, 100, -100, NAN], np.float32)
INT_MIN = np.iinfo(np.int32).min


def int32(*values):
    return np.array(values, np.int32)


@pytest.mark.parametrize(
    ("op_type", "x", "y", "want", "attributes"),
    [
        ("Div", (-7, 7, 5, INT_MIN), (2, -2, 0, -1), (-3, -3, 0, INT_MIN), {}),
        ("Mod", (-7, 7, 5, INT_MIN), (3, -3, 0, -1), (2, -2, 0, 0), {}),
        ("Mod", (-7, 7, 5, INT_MIN), (3, -3, 0, -1), (-1, 1, 0, 0), {"fmod": 1}),
        ("Pow", (3, 2), (17, 32), (129140163, 0), {}),
        ("Pow", (2, -1, 1, 0), (-1, -3, -2, -1), (0, -1, 1, 0), {}),
        ("BitShift", (1, 1, 1), (3, 32, -1), (8, 0, 0), {"direction": "LEFT"}),
        ("BitShift", (-8, -8, 8), (1, 40, -1), (-4, -1, 0), {"direction": "RIGHT"}),
    ],
)
def test_integer_corners(check, op_type, x, y, want, attributes):
    check(op_type, int32(*x), int32(*y), want=int32(*want), opset=28, **attributes)


def test_broadcast_attributes_of_old_opsets(check, random):
    x, y = random(2, 3, 3), random(3)
    check("Sub", x, y, opset=6, broadcast=1, axis=1, want=x - y[:, None])
    check("Less", x, y, opset=6, broadcast=1, want=x < y)
    check("PRelu", x, y, opset=6, want=np.where(x < 0, x * y[:, None], x))


@pytest.mark.parametrize("op_type", ["Sum", "Mean", "Max", "Min"])
def test_variadic(check, random, op_type):
    operands = [random(2, 1), AWKWARD, random()]
    function = getattr(np, op_type.lower())
    check(op_type, *operands, want=function(np.broadcast_arrays(*operands), axis=0))


def test_clip(check):
    check("Clip", AWKWARD, None, np.float32(1), want=np.minimum(AWKWARD, 1))
    check("Clip", AWKWARD, opset=6, min=2.0, max=1.0, want=np.clip(AWKWARD, 2, 1))


@pytest.mark.parametrize(
    ("op_type", "formula"),
    [
        ("Elu", lambda x: np.where(x < 0, np.expm1(x), x)),
        ("HardSwish", lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
        ("Mish", lambda x: x * np.tanh(np.log1p(np.exp(x)))),
        ("Relu", lambda x: np.maximum(x, 0)),
        ("Softplus", lambda x: np.log1p(np.exp(x))),
    ],
)
def test_activations(check, op_type, formula):
    check(op_type, AWKWARD, want=formula(AWKWARD.astype(np.float64)).astype(np.float32))


def test_nan_is_true(check):
    check("Cast", AWKWARD, to=9, want=AWKWARD.astype(bool))


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax", "Hardmax"])
def test_old_softmax_covers_the_later_axes(check, random, op_type):
    check(op_type, random(2, 3, 4), opset=11)


@pytest.mark.parametrize("kind", ["L1", "L2", "LogSumExp", "Mean", "Min", "Prod", "SumSquare"])
def test_reductions(check, random, kind):
    check(f"Reduce{kind}", random(2, 3, 4), np.array([-1, 0]), keepdims=0)


def test_reduction_corners(check):
    x = np.array([[1000, 1000], [-INF, -INF], [INF, 0]], np.float32)
    check("ReduceLogSumExp", x, [1], want=np.logaddexp(x[:, :1], x[:, 1:]))
    check("ReduceMin", np.ones((0, 2), np.int32), [0], want=int32([2**31 - 1] * 2))
    check("ReduceL1", -x, opset=18, noop_with_empty_axes=1, want=abs(x))
    check("ReduceMean", int32(2**30, 2**30, 2**30 + 1), want=int32(2**30))


@pytest.mark.parametrize(("length", "exclusive", "reverse"), [(5, 1, 0), (33, 0, 1), (1100, 1, 1)])
def test_running_sums(check, length, exclusive, reverse):
    x = np.random.default_rng(0).integers(-9, 9, (2, length, 3))
    check("CumSum", x, np.array(1), exclusive=exclusive, reverse=reverse)


def test_arg_extremes(check):
    x = np.array([[1, 3, 3], [2, NAN, 5]], np.float32)
    check("ArgMax", x, axis=1, keepdims=0, want=np.array([1, 1]))
    check("ArgMax", x, axis=1, select_last_index=1, want=np.array([[2], [1]]))


@pytest.mark.parametrize(("length", "k", "largest"), [(7, 7, 1), (300, 3, 0), (5000, 2, 1)])
def test_top_k_keeps_ties_in_order(check, length, k, largest):
    x = np.random.default_rng(0).integers(0, 9, (length, 2)).astype(np.float32)
    check("TopK", x, np.array([k]), axis=0, largest=largest, dtypes=["float32", "int64"])


def test_norms_survive_a_large_mean(check):
    x = np.array([[[8192, 8193], [8190, 8195]]], np.float32)
    want = ((x - 8192.5) / np.sqrt(3.25 + 1e-5)).astype(np.float32)
    ones, zeros = np.ones(2, np.float32), np.zeros(2, np.float32)
    check("GroupNormalization", x, ones, zeros, opset=21, num_groups=1, want=want)
    check("LayerNormalization", x, ones, axis=1, want=want)


def test_half_precision_statistics_do_not_overflow(check):
    x, ones = np.array([[1000, -1000]], np.float16), np.ones(2, np.float16)
    check("RMSNormalization", x, ones, opset=23, want=np.sign(x))


def test_bfloat16(check):
    x = np.array([1.5, -2], "bfloat16")
    check("Mul", x, x, want=x * x)


def test_other_norms(check, random):
    x, scale, bias = random(2, 5, 3, 2), random(5), random(5)
    check("InstanceNormalization", x, scale, bias)
    check("BatchNormalization", x, scale, bias, random(5), abs(random(5)))
    check("LRN", x, size=3, alpha=0.5)


def test_matrix_products(check, random):
    check("Gemm", random(3, 2), random(4, 3), random(2, 1), transA=1, transB=1, alpha=0.5, beta=2.0)
    check("MatMul", random(2, 0), random(0), want=np.zeros(2, np.float32))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 1, 3, 4), (1, 2, 5, 4)]),
        ("...ii,j", [(2, 3, 3), (4,)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
    ],
)
def test_einsum(check, random, equation, shapes):
    operands = [random(*shape) for shape in shapes]
    check("Einsum", *operands, equation=equation, want=np.einsum(equation, *operands))


def test_quantization(check):
    x, scale = np.array([[0.5, 1.5, -300], [5, -1, 900]], np.float32), np.float32([1, 2])
    check("QuantizeLinear", x, scale, np.int8([1, -1]), axis=0, dtypes=["int8"])
    check(
        "DequantizeLinear", np.uint8([[0], [255]]), scale, np.uint8([9, 1]), axis=0, dtypes=["f4"]
    )
    check("DynamicQuantizeLinear", x, dtypes=["uint8", "float32", "uint8"])
