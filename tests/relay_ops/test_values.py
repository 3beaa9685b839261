"""Every operator and dtype against the specification, on all pairs of awkward values."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from tvm import relax

from support import build, const, evaluate, module, normal, ulps
from tvm_ext import relay_ops
from tvm_ext.relay_ops.dtypes import ANY, FLOAT, HALF, INTEGER, NUMBER

BINARY = {name: x for name, x in relay_ops.TABLE.items() if len(x.operands) == 2}
ULP_BOUNDS = {"pow": 4, "atan2": 2, "log_add_exp": 4}
# With a constant on the other side, each of these is itself or another operator, so each constant
# is compiled on one side only.
MIRRORED = {"elementwise_add", "elementwise_mul", "equal", "not_equal", "log_add_exp"}
MIRRORED |= {"greater_than", "greater_equal", "less_than", "less_equal"}
MIRRORED |= {f"{kind}_{op}" for kind in ("bitwise", "logical") for op in ("and", "or", "xor")}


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
    "log_add_exp": "logaddexp",
}


def specified(name, x, y, bounds=ULP_BOUNDS):
    x, y = np.broadcast_arrays(x, y)
    if x.dtype.name in INTEGER and name in INTEGER_RULES:
        return on_integers(INTEGER_RULES[name])(x, y)
    function = getattr(np, NUMPY_NAMES.get(name, name))
    with np.errstate(all="ignore"):
        if name in bounds and x.dtype.name in FLOAT:
            return function(x.astype("f8"), y.astype("f8"))
        if x.itemsize == 2 and x.dtype.name in FLOAT:  # computed in float32, rounded once
            result = function(x.astype("f4"), y.astype("f4"))
            return result if result.dtype == bool else result.astype(x.dtype)
        return function(x, y)


def assert_specified(name, got, x, y, bounds=ULP_BOUNDS):
    want = specified(name, x, y, bounds)
    assert got.shape == want.shape
    if name in bounds and x.dtype.name in FLOAT:
        assert got.dtype == x.dtype
        wrong = ulps(got, want) > bounds[name]
        if name == "log_add_exp":  # its two terms can cancel
            with np.errstate(invalid="ignore"):
                wrong &= ~(np.abs(got - want) <= ml_dtypes.finfo(x.dtype).eps)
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


def test_remainder_shares_the_implementations_of_mod():
    assert relay_ops.remainder.implementations == relay_ops.mod.implementations


def test_the_table_is_complete():
    assert len(BINARY) == 26 + len(["fmod", "isclose", "log_add_exp"])


@pytest.mark.parametrize("dtype", ANY)
def test_tensors_in_vector_bodies(dtype):
    values = awkward(dtype)
    x, y = (np.tile(grid.ravel(), 64) for grid in np.meshgrid(values, values))
    results = evaluate(lambda a, b: [op(a, b) for op in operators(dtype).values()], x, y)
    for name, got in zip(operators(dtype), results, strict=True):
        assert_specified(name, got, x, y)


QUICK_TAILS = {("float32", 1), ("float32", 3), ("bfloat16", 3), ("int8", 3), ("int64", 1)}


@pytest.mark.parametrize(
    ("dtype", "lanes"),
    [
        pytest.param(*case, marks=[] if case in QUICK_TAILS else [pytest.mark.slow])
        for case in itertools.product(ANY, (1, 3))
    ],
)
def test_tensors_in_tails(dtype, lanes):
    values = awkward(dtype)
    pairs = [grid.reshape(-1, 1).repeat(lanes, 1) for grid in np.meshgrid(values, values)]
    run = build(
        module(lambda a, b: [op(a, b) for op in operators(dtype).values()], *(x[0] for x in pairs))
    )
    rows = [run(x, y) for x, y in zip(*pairs, strict=True)]
    for name, got in zip(operators(dtype), zip(*rows, strict=True), strict=True):
        assert_specified(name, np.stack(got), *pairs)


def check_constants(dtype, name):
    values = awkward(dtype)
    # Whole vectors and a tail. The operand is rotated, so that each value visits both.
    x = np.resize(values, 64 // values.itemsize + 3 if dtype not in HALF else 19)
    cases = [
        (value, left)
        for position, value in enumerate(values)
        for left in ([position % 2] if name in MIRRORED else [False, True])
    ]

    def ordered(constant, tensor, left):
        return (constant, tensor) if left else (tensor, constant)

    def body(a):
        return [BINARY[name](*ordered(const(value, dtype), a, left)) for value, left in cases]

    run = build(module(body, x))
    rows = np.stack([np.resize(np.roll(values, shift), len(x)) for shift in range(len(values))])
    for (value, left), got in zip(cases, zip(*map(run, rows), strict=True), strict=True):
        # A kernel with several divisions may multiply by a constant divisor's reciprocal.
        bounds = ULP_BOUNDS | ({"divide": 1} if dtype == "float32" and not left else {})
        assert_specified(name, np.stack(got), *ordered(np.asarray(value), rows, left), bounds)


QUICK_CONSTANTS = {
    "float32": ["elementwise_add", "elementwise_mul", "divide", "max", "not_equal"],
    "int32": ["divide", "left_shift"],
    "uint32": ["elementwise_mul"],
    "uint64": ["less_than"],
}


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        pytest.param(d, name, marks=[] if name in QUICK_CONSTANTS.get(d, ()) else pytest.mark.slow)
        for d in ANY
        for name in operators(d)
        if name != "remainder"
    ],
)
def test_constants(dtype, name):
    check_constants(dtype, name)


@pytest.mark.parametrize("name", ["divide", "floor_divide"])
def test_a_lone_division_by_a_constant_is_exact(name):
    patterns = np.random.default_rng(0).integers(0, 2**32, 50_000, "uint32").view("float32")
    x = np.concatenate([awkward("float32"), patterns])
    [got] = evaluate(lambda a: BINARY[name](a, const(-3)), x)
    assert_specified(name, got, x, np.array(-3, "float32"))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64"])
def test_integer_pow_of_all_magnitudes(dtype):
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    x, y = random.integers(limits.min, limits.max, (2, 2000), dtype)
    y >>= random.integers(0, limits.bits, len(y), dtype)
    assert_specified("pow", evaluate(relay_ops.pow, x, y)[0], x, y)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_of_ordinary_size(dtype):
    names = ["pow", "atan2", "log_add_exp", "floor_divide", "mod", "fmod"]
    x, y = (normal(3001, dtype=dtype, seed=seed) * 4 for seed in (1, 2))
    results = evaluate(lambda a, b: [BINARY[name](a, b) for name in names], x, y)
    for name, got in zip(names, results, strict=True):
        assert_specified(name, got, x, y)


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


@pytest.mark.parametrize(
    "base",
    ["int8", "float32", *(pytest.param(x, marks=pytest.mark.slow) for x in ("int64", *HALF))],
)
def test_pow_of_mixed_types(base):
    x = np.array([[-3], [-1], [0], [1], [2], [5]], base)
    exponents = [np.array([0, 1, 2, 3], dtype) for dtype in NUMBER]
    results = evaluate(lambda a, *ys: [relay_ops.pow(a, y) for y in ys], x, *exponents)
    for got in results:
        np.testing.assert_array_equal(
            got, (x.astype("f8") ** [0, 1, 2, 3]).astype(base), strict=True
        )


@pytest.mark.parametrize(("base", "exponent"), [("int32", "uint64"), ("int64", "int8")])
def test_integer_pow_of_mixed_widths_wraps(base, exponent):
    x, y = awkward(base)[:, None], awkward(exponent)
    assert_specified("pow", evaluate(relay_ops.pow, x, y)[0], x, y)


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


def test_a_fused_chain_is_not_rearranged():
    values = awkward("float32")
    x, y = (grid.ravel() for grid in np.meshgrid(values, values))

    def chains(a, b, zero, minus_one):
        return [(a + b) - b, b - (a + b), a * b / b, a + a * minus_one, a + zero, zero - a]

    results = evaluate(lambda a, b: chains(a, b, const(0), const(-1)), x, y)
    with np.errstate(all="ignore"):
        for got, want in zip(results, chains(x, y, np.float32(0), np.float32(-1)), strict=True):
            assert not ulps(got, want.astype("f8")).any()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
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
