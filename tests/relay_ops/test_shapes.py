"""Random shapes against NumPy, and the gradient against finite differences."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from tvm import ir, relax

import tvm_ext
from support import build, emit, evaluate, module, normal, tensor_type
from tvm_ext import relay_ops

RANKS = st.integers(0, 6)
SIZES = st.sampled_from([2, 3, 1, 2, 3, 1, 5, 2, 0])
ROW_LENGTHS = SIZES | st.sampled_from([17, 70])


def compiling(examples):
    """Shrinking would compile hundreds of times."""
    return settings(max_examples=examples, phases=[Phase.generate])


@dataclass
class Case:
    """Two operands; each has `start` dimensions of the result in front of its own."""

    rank: int
    axis: int
    shapes: list
    starts: list

    def padded(self, arrays):
        return [
            x.reshape((1,) * start + x.shape + (1,) * (self.rank - start - x.ndim))
            for x, start in zip(arrays, self.starts, strict=True)
        ]

    def arrays(self, dtype="float32"):
        return [normal(*shape, dtype=dtype, seed=n) for n, shape in enumerate(self.shapes)]


def full_shapes(rank, sizes=SIZES, rows=ROW_LENGTHS):
    return st.tuples(*[sizes] * (rank - 1), *[rows] * (rank > 0))


def stretchable(shape):
    return st.tuples(*(st.sampled_from([size, 1, size]) for size in shape))


@st.composite
def cases(draw, rows=ROW_LENGTHS):
    rank = draw(RANKS)
    lower = draw(st.integers(0, rank))
    axis = draw(st.integers(-1, rank - lower))
    full, start = draw(full_shapes(rank, rows=rows)), rank - lower if axis == -1 else axis
    shapes = [draw(stretchable(full)), draw(stretchable(full[start : start + lower]))]
    order = draw(st.sampled_from([1, -1]))
    return Case(rank, axis, shapes[::order], [0, start][::order])


def check_static(batch):
    arrays = [x for case in batch for x in case.arrays()]

    def body(*xs):
        return [
            relay_ops.subtract(*xs[2 * n : 2 * n + 2], axis=c.axis) for n, c in enumerate(batch)
        ]

    for case, got in zip(batch, evaluate(body, *arrays), strict=True):
        np.testing.assert_array_equal(got, np.subtract(*case.padded(case.arrays())), strict=True)


@settings(max_examples=300)
@given(
    st.lists(st.lists(st.integers(0, 3), max_size=6), min_size=2, max_size=2), st.integers(-3, 7)
)
def test_inference_accepts_just_what_numpy_does(shapes, axis):
    x, y = (relax.Var("x", tensor_type((shape, "int8"))) for shape in shapes)
    lower, higher = sorted(shapes, key=len)
    slack = len(higher) - len(lower)
    try:
        if not -1 <= axis <= slack:
            raise ValueError
        want = np.broadcast_shapes(higher, lower + [1] * (0 if axis == -1 else slack - axis))
    except ValueError:
        with pytest.raises(tvm_ext.Error):
            relay_ops.equal(x, y, axis=axis)
    else:
        assert relay_ops.equal(x, y, axis=axis).ty == relax.TensorType(want, "bool")


@compiling(15)
@given(st.lists(cases(), min_size=4, max_size=4))
def test_static_shapes(batch):
    check_static(batch)


@pytest.mark.parametrize(
    "rank", [rank if rank < 4 else pytest.param(rank, marks=pytest.mark.slow) for rank in range(7)]
)
def test_every_legal_axis(rank):
    """Sizes are 2 or 1, so a misplaced operand gives wrong values rather than an error."""
    random, batch = np.random.default_rng(rank), []
    for lower in range(rank + 1):
        for axis in range(-1, rank - lower + 1):
            shapes = [tuple(random.choice([2, 2, 2, 1], own).tolist()) for own in (rank, lower)]
            starts, order = [0, rank - lower if axis == -1 else axis], random.choice([1, -1])
            batch.append(Case(rank, axis, shapes[::order], starts[::order]))
    check_static(batch)


@st.composite
def symbolic_cases(draw, rows=ROW_LENGTHS):
    """Declared shapes, and several calls that fit them.

    A size is a number, a symbol that the operands share, or a symbol of the operand's own.
    """
    first = draw(cases(rows=rows))
    shared = [ir.Var(f"n{dimension}", "int64") for dimension in range(first.rank)]
    kinds = st.sampled_from(["own", "number", "shared"])
    declared, fixed = [], {}
    for shape, start in zip(first.shapes, first.starts, strict=True):
        declared.append([])
        for dimension, size in enumerate(shape, start):
            choices = {"own": ir.Var("m", "int64"), "number": size, "shared": shared[dimension]}
            declared[-1].append(choices[kind := draw(kinds)])
            if kind == "number" and size != 1:
                fixed[dimension] = size
    calls = []
    for _ in range(6):
        full = [fixed.get(*item) for item in enumerate(draw(full_shapes(first.rank, rows=rows)))]
        values = {}
        shapes = [
            [
                size
                if isinstance(size, int)
                else values.setdefault(size, draw(st.sampled_from([full[dimension], 1])))
                for dimension, size in enumerate(shape, start)
            ]
            for shape, start in zip(declared, first.starts, strict=True)
        ]
        calls.append(Case(first.rank, first.axis, shapes, first.starts))
    return declared, calls


def check_symbolic(declared, calls):
    types = [(shape, "float32") for shape in declared]
    run = build(module(lambda x, y: relay_ops.subtract(x, y, axis=calls[0].axis), *types))
    for case in calls:
        want = np.subtract(*case.padded(case.arrays()))
        np.testing.assert_array_equal(run(*case.arrays())[0], want, strict=True)


@compiling(10)
@given(symbolic_cases())
def test_symbolic_shapes(case):
    check_symbolic(*case)


@pytest.mark.slow
@compiling(25)
@given(symbolic_cases())
def test_more_symbolic_shapes(case):
    check_symbolic(*case)


@compiling(12)
@given(st.data())
def test_where_and_broadcast_to(data):
    full = data.draw(RANKS.flatmap(full_shapes))
    suffixes = st.integers(0, len(full)).flatmap(lambda start: stretchable(full[start:]))
    condition, x, y = (normal(*data.draw(suffixes), seed=seed) for seed in range(3))
    condition = np.asarray(condition > 0)
    axes = [axis for axis in range(len(full)) if data.draw(st.booleans())]
    z = normal(*data.draw(stretchable([full[axis] for axis in axes])))
    spelled = [axis - len(full) * data.draw(st.booleans()) for axis in axes]
    chosen, wide = evaluate(
        lambda c, a, b, d: [relay_ops.where(c, a, b), relay_ops.broadcast_to(d, full, spelled)],
        *(condition, x, y, z),
    )
    np.testing.assert_array_equal(chosen, np.where(condition, x, y), strict=True)
    absent = tuple(set(range(len(full))) - set(axes))
    np.testing.assert_array_equal(
        wide, np.broadcast_to(np.expand_dims(z, absent), full), strict=True
    )


def gradients(dout, x, y, axis):
    pair = emit(relay_ops.elementwise_add_grad(dout, x, y, axis))
    return [pair[0], pair[1]]


def assert_finite_differences(case, differentiate):
    """Of the loss sum(sin(x + y)), whose gradient by x + y is the cosine."""
    arrays, step = case.arrays("float64"), 1e-5
    found = differentiate(np.asarray(np.cos(np.add(*case.padded(arrays)))), *arrays)
    for array, got in zip(arrays, found, strict=True):
        want = np.zeros_like(array)
        for position in np.ndindex(array.shape):
            centre = array[position]
            for sign in (1, -1):
                array[position] = centre + sign * step
                want[position] += sign * np.sin(np.add(*case.padded(arrays))).sum() / (2 * step)
            array[position] = centre
        np.testing.assert_allclose(got, want, atol=1e-7, strict=True)


@compiling(20)
@given(cases(rows=SIZES))
def test_gradient(case):
    assert_finite_differences(
        case, lambda *arrays: evaluate(lambda *xs: gradients(*xs, case.axis), *arrays)
    )


@compiling(5)
@given(symbolic_cases(rows=SIZES))
def test_gradient_with_symbolic_shapes(case):
    declared, calls = case
    result = [ir.Var("k", "int64") for _ in range(calls[0].rank)]
    types = [(shape, "float64") for shape in (result, *declared)]
    run = build(module(lambda *xs: gradients(*xs, calls[0].axis), *types))
    for call in calls:
        assert_finite_differences(call, run)


def test_gradient_has_the_dtype_of_dout_and_sums_half_floats_in_float32():
    dout = np.ones((5000, 2), "float16")
    x, y = np.zeros((5000, 2), "int8"), np.zeros(2, "float64")
    dx, dy = evaluate(lambda *xs: gradients(*xs, -1), dout, x, y)
    np.testing.assert_array_equal(dx, dout, strict=True)
    np.testing.assert_array_equal(dy, np.float16([5000, 5000]), strict=True)
