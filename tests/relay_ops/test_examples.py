"""Worked examples, and the mistakes that other broadcast libraries have made."""

import math

import numpy as np
import pytest
from numpy import inf, nan
from tvm import relax

import tvm_ext
from support import emit, evaluate, module, normal
from tvm_ext import passes, relay_ops

EXAMPLES = {
    "int32": [
        ("divide", -7, 2, -3),
        ("floor_divide", -7, 2, -4),
        *((name, -7, 3, 2) for name in ("mod", "remainder")),
        *((name, 7, -3, -2) for name in ("mod", "remainder")),
        ("fmod", -7, 3, -1),
        *((name, 7, 0, 0) for name in ("divide", "floor_divide", "mod", "remainder", "fmod")),
        *((name, -(2**31), -1, -(2**31)) for name in ("divide", "floor_divide")),
        ("right_shift", -8, 1, -4),
        *(("left_shift", 1, count, 0) for count in (32, -1)),
        *(("right_shift", x, count, -(x < 0)) for x in (8, -8) for count in (32, -1)),
        ("pow", 3, 17, 129140163),
        ("pow", 3, 21, 3**21 - 2 * 2**32),
        *(("pow", x, -3, want) for x, want in [(0, 0), (2, 0), (1, 1), (-1, -1)]),
        ("logical_and", 2, 4, True),
        ("logical_xor", 2, -1, False),
    ],
    "int8": [("logical_right_shift", -8, 1, 124)],
    "float32": [
        ("floor_divide", 1, 0.1, 9),
        ("mod", -4, 2, 0.0),
        ("mod", 1e10, 3, 1),
        *((name, *pair, nan) for name in ("max", "min") for pair in [(1, nan), (nan, 1)]),
        ("not_equal", 1, nan, True),
        ("atan2", inf, inf, math.pi / 4),
        ("atan2", -0.0, -1, -math.pi),
        ("atan2", nan, 0, nan),
        ("isclose", 1, inf, False),
        ("isclose", inf, -inf, False),
        ("isclose", inf, inf, True),
        ("isclose", 1e-7, 0, False),
        ("isclose", nan, nan, False),
    ],
    "float64": [("floor_divide", 1, 0.1, 9), ("mod", 4, -2, -0.0)],
}


@pytest.mark.parametrize("dtype", EXAMPLES)
def test_single_values(dtype):
    names, xs, ys, _ = zip(*EXAMPLES[dtype], strict=True)
    distinct = list(dict.fromkeys(names))
    results = evaluate(
        lambda a, b: [getattr(relay_ops, name)(a, b) for name in distinct],
        np.array(xs, dtype),
        np.array(ys, dtype),
    )
    for position, (name, x, y, want) in enumerate(EXAMPLES[dtype]):
        got = results[distinct.index(name)][position]
        # The text of a number tells the zeros apart, and makes NaN equal to itself.
        assert repr(got) == repr(got.dtype.type(want)), (name, x, y)


@pytest.mark.parametrize("axis", [-1, 3])
def test_an_axis_that_does_not_fit(axis):
    with pytest.raises(tvm_ext.Error, match=r"float32\[2, 3, 4, 5\], float32\[3, 4\]"):
        module(lambda a, b: relay_ops.max(a, b, axis=axis), normal(2, 3, 4, 5), normal(3, 4))


def test_axis_places_the_lower_rank_on_either_side():
    x, y, z, w = normal(2, 3, 4, 5), normal(3, 4), normal(4, 1, 3), normal(2, 3)
    subtract = relay_ops.subtract
    results = evaluate(
        lambda a, b, c, d: [subtract(a, b, axis=1), subtract(b, a, axis=1), subtract(c, d)],
        *(x, y, z, w),
    )
    for got, want in zip(results, [x - y[..., None], y[..., None] - x, z - w], strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_isclose_attributes(dtype):
    values = np.array([0, 1e-9, 1, 1.05, 1.104, 2, inf, -inf, nan], dtype)
    x, y = values[:, None], values
    options = [{}, {"equal_nan": True}, {"rtol": 0.1, "atol": 0}, {"rtol": 0, "atol": 1}]
    *results, placed, lax = evaluate(
        lambda a, b: [
            *(relay_ops.isclose(a, b, **option) for option in options),
            relay_ops.isclose(a, b, axis=0),
            relay_ops.isclose(a, b, atol=inf if dtype == "float64" else 1e300),
        ],
        *(x, y),
    )
    for option, got in zip(options, results, strict=True):
        np.testing.assert_array_equal(got, np.isclose(x, y, **option), strict=True)
    np.testing.assert_array_equal(placed, x == x, strict=True)
    np.testing.assert_array_equal(lax, (x == y) | np.isfinite(x) & np.isfinite(y))


def test_broadcast_to():
    columns, rows, negative = evaluate(
        lambda a: [
            relay_ops.broadcast_to(a, (2, 3), broadcast_axes=[0]),
            relay_ops.broadcast_to(a, (3, 2)),
            relay_ops.broadcast_to(a, (2, 3), [-2]),
        ],
        np.int32([1, 2]),
    )
    assert columns.tolist() == negative.tolist() == [[1, 1, 1], [2, 2, 2]]
    assert rows.tolist() == [[1, 2]] * 3


@pytest.mark.parametrize("axes", [[1, 0], [0, 0], [1, -1]])
def test_broadcast_axes_are_not_sorted_or_repeated(axes):
    with pytest.raises(tvm_ext.Error, match="broadcast_axes must increase"):
        module(lambda a: relay_ops.broadcast_to(a, (2, 2), axes), normal(2, 2))


@pytest.mark.parametrize(
    ("size", "axis", "want"), [(2, 0, [3, 12]), (3, -1, [3, 5, 7]), (3, 1, [3, 5, 7])]
)
def test_the_gradient_with_the_lower_rank_on_either_side(size, axis, want):
    def body(dout, high, low):
        pairs = [(high, low), (low, high)]
        results = [emit(relay_ops.elementwise_add_grad(dout, *pair, axis)) for pair in pairs]
        return [result[position] for result in results for position in (0, 1)]

    dout = np.arange(6, dtype="float32").reshape(2, 3)
    results = evaluate(body, dout, normal(2, 3), normal(size))
    assert [x.tolist() for x in results] == [dout.tolist(), want, want, dout.tolist()]


def test_the_gradient_becomes_one_function_for_each_operand():
    mod = module(relay_ops.elementwise_add_grad, normal(2, 3), normal(2, 3), normal(3))
    after = passes.DecomposeGradients()(mod)
    assert "elementwise_add_grad" in mod.script() and "elementwise_add_grad" not in after.script()
    assert after["main"].script().count("call_tir") == 2
    assert after.script().count("T.init()") == 1  # equal shapes copy


def test_variadic_operators():
    x, y, z = normal(2, 1, 19), normal(3, 1), normal(19)
    z[3] = nan
    chains = [relay_ops.add_n, relay_ops.mean_n, relay_ops.max_n, relay_ops.min_n]
    results = evaluate(
        lambda *xs: [chain(*xs[:count]) for count in (3, 1) for chain in chains], x, y, z
    )
    stacked = np.stack(np.broadcast_arrays(x, y, z))
    wanted = [stacked.sum(0), stacked.mean(0), stacked.max(0), stacked.min(0), x, x, x, x]
    for got, want in zip(results, wanted, strict=True):
        np.testing.assert_array_max_ulp(np.nan_to_num(got, nan=99), np.nan_to_num(want, nan=99))


def test_the_mean_of_half_floats_does_not_overflow():
    x = np.float16([60000, 1])
    [got] = evaluate(lambda a: relay_ops.mean_n(relax.op.abs(a), a, a), x)
    np.testing.assert_array_equal(got, x, strict=True)
