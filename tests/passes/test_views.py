"""GatherToViews, applied alone."""

import numpy as np
import pytest
import tvm
from tvm import relax

from support import HOST, const, declined, launches, module, normal
from tvm_ext import passes
from tvm_ext.pipeline import kernel_passes

REGULAR = {
    "transposed columns": [1, 5, 9, 2, 6, 10],
    "one index": 7,
    "a run": [3, 4, 5, 6],
    "reversed": list(range(11, -1, -1)),
    "every third, backwards": [10, 7, 4, 1],
    "a matrix": [[0, 2, 4], [1, 3, 5]],
    "two runs": [8, 9, 10, 11, 0, 1, 2],
    "repeats": np.repeat(np.arange(12), 3),
    "overlapping windows": np.arange(10)[:, None] + np.arange(3),
}
SCATTERED = np.random.default_rng(0).integers(0, 12, 60)


def take(x, indices, axis=1, mode="fast"):
    return relax.op.take(x, const(indices, "int64"), axis, mode)


def test_regular_indices_become_views(check_with_stock_tvm):
    x = normal(2, 12, 3)
    mod = module(lambda x: [take(x, indices) for indices in REGULAR.values()], x)
    result = passes.GatherToViews()(mod)
    assert "take" in mod.script() and "take" not in result.script()
    assert not declined(result)
    check_with_stock_tvm(result, [x], [x.take(indices, 1) for indices in REGULAR.values()])


@pytest.mark.parametrize(
    ("size", "indices", "mode", "reason"),
    [
        (12, SCATTERED, "fast", "its indices form more than 8 strided regions"),
        (12, [-1, 0, 13], "wrap", "not all of its indices are from 0 to 11"),
        (tvm.ir.Var("n", "int64"), [0, 1], "fast", "the size of its axis is not a constant"),
    ],
    ids=["scattered", "wrapped", "symbolic"],
)
def test_other_gathers_say_why(check_with_stock_tvm, size, indices, mode, reason):
    x = normal(2, 12)
    mod = module(lambda x: take(x, indices, mode=mode), ((2, size), "float32"))
    result = passes.GatherToViews()(mod)
    assert declined(result) == [f"take stays a gather: {reason}"]
    check_with_stock_tvm(result, [x], [x.take(indices, 1, mode="wrap")])


def test_indices_that_come_at_run_time_are_left_alone():
    mod = module(lambda x, at: relax.op.take(x, at, 0), normal(12), np.arange(3))
    tvm.ir.assert_structural_equal(passes.GatherToViews()(mod), mod)


@pytest.mark.parametrize(("shape", "indices"), [((3, 12, 0), [1, 5, 9, 2, 6, 10]), ((3, 12), [])])
def test_an_empty_gather_is_left_alone(shape, indices):
    mod = module(lambda x: take(x, indices), normal(*shape))
    tvm.ir.assert_structural_equal(passes.GatherToViews()(mod), mod)


def test_the_reason_reaches_the_fused_kernel():
    mod = module(lambda x: relax.op.exp(take(x, SCATTERED)), normal(2, 12))
    result = tvm.transform.Sequential(kernel_passes(HOST))(mod)
    assert len(launches(result)) == 1
    assert any("more than 8 strided regions" in reason for reason in declined(result))
