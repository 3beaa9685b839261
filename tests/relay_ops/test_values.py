"""Every operator and dtype against the specification, on all pairs of awkward values."""

import ml_dtypes
import numpy as np
import pytest
from tvm import relax

from support import build, const, evaluate, module, ulps
from tvm_ext import relay_ops
from tvm_ext.relay_ops.dtypes import ANY, FLOAT, INTEGER, NUMBER

BINARY = {name: x for name, x in relay_ops.TABLE.items() if len(x.operands) == 2}
ULP_BOUNDS = {"pow": 4, "atan2": 2}


def awkward(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOAT:
        limits = ml_dtypes.finfo(dtype)
        sizes = [0, 1, limits.max, np.inf, limits.smallest_subnormal]
        others = [np.nan, 0.1, 2, -3, 0.5, limits.smallest_normal]
        return np.array([sign * float(x) for x in sizes for sign in (1, -1)] + others).astype(dtype)
    limits = np.iinfo(dtype)
    numbers = [0, 1, -1, 2, 3, 7, -7, limits.bits - 1, limits.bits, 100, limits.min, limits.max]
    return np.array(sorted({x for x in numbers if limits.min <= x <= limits.max}), dtype)


def on_integers(function):
    """Apply a function of Python integers and the width in bits, and wrap the result."""

    def wrapped(x, y):
        bits = 8 * x.itemsize
        pairs = zip(x.ravel().tolist(), y.ravel().tolist(), strict=True)
        results = [function(a, b, bits) % 2**bits for a, b in pairs]
        return np.array(results, f"uint{bits}").view(x.dtype).reshape(x.shape)

    return wrapped


def truncated(a, b):
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


INTEGER_RULES = {
    "divide": lambda a, b, _: truncated(a, b),
    "floor_divide": lambda a, b, _: a // b if b else 0,
    "mod": lambda a, b, _: a % b if b else 0,
    "remainder": lambda a, b, _: a % b if b else 0,
    "fmod": lambda a, b, _: a - truncated(a, b) * b if b else 0,
    "pow": lambda a, b, bits: pow(a, b, 2**bits) if b >= 0 else a ** (b % 2) * (abs(a) == 1),
    "left_shift": lambda a, b, bits: a << b if 0 <= b < bits else 0,
    "right_shift": lambda a, b, bits: a >> b if 0 <= b < bits else -(a < 0),
    "logical_right_shift": lambda a, b, bits: a % 2**bits >> b if 0 <= b < bits else 0,
}
NUMPY_NAMES = {
    "elementwise_add": "add",
    "elementwise_mul": "multiply",
    "max": "maximum",
    "min": "minimum",
    "greater_than": "greater",
    "less_than": "less",
}


def specified(name, x, y):
    x, y = np.broadcast_arrays(x, y)
    if x.dtype.name in INTEGER and name in INTEGER_RULES:
        return on_integers(INTEGER_RULES[name])(x, y)
    function = getattr(np, NUMPY_NAMES.get(name, name))
    with np.errstate(all="ignore"):
        if name in ULP_BOUNDS:
            return function(x.astype("f8"), y.astype("f8"))
        if x.itemsize == 2 and x.dtype.name in FLOAT:  # computed in float32, rounded once
            result = function(x.astype("f4"), y.astype("f4"))
            return result if result.dtype == bool else result.astype(x.dtype)
        return function(x, y)


def assert_specified(name, got, x, y):
    want = specified(name, x, y)
    assert got.shape == want.shape
    if name in ULP_BOUNDS and x.dtype.name in FLOAT:
        assert got.dtype == x.dtype
        wrong = ulps(got, want) > ULP_BOUNDS[name]
    else:
        assert got.dtype == want.dtype
        wrong = got != want
        if got.dtype.name in FLOAT:
            if name not in ("max", "min"):  # NumPy leaves the sign of max(0, -0) to the CPU
                wrong |= np.signbit(got) != np.signbit(want)
            wrong &= ~(np.isnan(got) & np.isnan(want))
    x, y = np.broadcast_arrays(x, y)
    assert not wrong.any(), (name, x[wrong], y[wrong], got[wrong], want[wrong])


def operators(dtype):
    return {name: operator for name, operator in BINARY.items() if dtype in operator.dtypes}


def test_the_table_is_complete():
    assert len(BINARY) == 26 + len(["fmod", "isclose"])


@pytest.mark.parametrize("dtype", ANY)
def test_tensors_in_vector_bodies(dtype):
    values = awkward(dtype)
    x, y = (np.tile(grid.ravel(), 64) for grid in np.meshgrid(values, values))
    results = evaluate(lambda a, b: [op(a, b) for op in operators(dtype).values()], x, y)
    for name, got in zip(operators(dtype), results, strict=True):
        assert_specified(name, got, x, y)


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("dtype", ANY)
def test_tensors_in_tails(dtype, lanes):
    values = awkward(dtype)
    pairs = [grid.reshape(-1, 1).repeat(lanes, 1) for grid in np.meshgrid(values, values)]
    run = build(module(lambda a, b: [op(a, b) for op in operators(dtype).values()], *(x[0] for x in pairs)))
    rows = [run(x, y) for x, y in zip(*pairs, strict=True)]
    for name, got in zip(operators(dtype), zip(*rows, strict=True), strict=True):
        assert_specified(name, np.stack(got), *pairs)


def check_constants(dtype, names):
    values = awkward(dtype)
    x = np.resize(values, 2 * len(values) + 3)
    cases = [(name, value, left) for name in names for value in values for left in (False, True)]

    def body(a):
        operands = ((const(value, dtype), a)[:: 1 if left else -1] for _, value, left in cases)
        return [BINARY[name](*pair) for (name, *_), pair in zip(cases, operands, strict=True)]

    for (name, value, left), got in zip(cases, evaluate(body, x), strict=True):
        assert_specified(name, got, *(np.asarray(value), x)[:: 1 if left else -1])


@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        ("float32", ["elementwise_mul", "divide", "max"]),
        ("float32", ["elementwise_add", "pow", "not_equal"]),
        ("int32", ["divide", "mod", "left_shift"]),
        ("uint64", ["subtract", "less_than"]),
    ],
)
def test_constants(dtype, names):
    check_constants(dtype, names)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "name"), [(d, name) for d in ANY for name in operators(d)])
def test_all_constants(dtype, name):
    check_constants(dtype, [name])


@pytest.mark.parametrize("dtype", ANY)
def test_where_and_broadcast_to_move_values_unchanged(dtype):
    x = awkward(dtype)
    keep = np.array([[True], [False]])
    chosen, wide = evaluate(
        lambda c, a, b: [relay_ops.where(c, a, b), relay_ops.broadcast_to(a, (len(x), 3), [0])],
        keep,
        x,
        x[::-1].copy(),
    )
    assert chosen.tobytes() == np.where(keep, x, x[::-1]).tobytes()
    assert wide.tobytes() == x.repeat(3).tobytes()


@pytest.mark.parametrize("base", ["int32", "int64", "float16", "float32", "float64"])
def test_pow_of_mixed_types(base):
    x = np.array([[-3], [-1], [0], [1], [2], [7]], base)
    exponents = [np.array([0, 1, 2, 5], dtype) for dtype in NUMBER]
    results = evaluate(lambda a, *ys: [relay_ops.pow(a, y) for y in ys], x, *exponents)
    for got in results:
        np.testing.assert_array_equal(got, (x.astype("f8") ** [0, 1, 2, 5]).astype(base), strict=True)


def test_an_integer_to_a_float_power_truncates_and_saturates():
    x, y = np.array([2, 10, -10, -8, 2], "int32"), np.array([0.5, 20, 21, 0.5, -1], "float32")
    assert evaluate(relay_ops.pow, x, y)[0].tolist() == [1, 2**31 - 1, -(2**31), 0, 0]


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_overflow_wraps_inside_a_fused_chain(dtype):
    x = awkward(dtype)
    one, two = const(1, dtype), const(2, dtype)
    grows, halved = evaluate(lambda a: [relax.op.greater(a + one, a), a * two / two], x)
    np.testing.assert_array_equal(grows, x + 1 > x)
    np.testing.assert_array_equal(halved, specified("divide", x * 2, np.array(2, dtype)))


@pytest.mark.parametrize("dtype", FLOAT)
def test_an_operand_given_twice_keeps_nan(dtype):
    x = awkward(dtype)
    for name, got in zip(
        operators(dtype),
        evaluate(lambda a: [op(a, a) for op in operators(dtype).values()], x),
        strict=True,
    ):
        assert_specified(name, got, x, x)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_casts_to_half_floats_round_once(half):
    step = float(ml_dtypes.finfo(half).eps)
    x = np.array([1 + step / 2 + 2.0**-40, 1 + step / 2, 1 + 1.5 * step, 1e300, -0.0, np.nan])
    [got] = evaluate(lambda a: relax.op.astype(a, half), x)
    np.testing.assert_array_equal(got.astype("f8"), [1 + step, 1, 1 + 2 * step, np.inf, 0, np.nan])
