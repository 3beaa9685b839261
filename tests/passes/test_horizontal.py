"""FuseHorizontally, applied alone to modules that stock TVM has legalized."""

import numpy as np
import tvm
from tvm import relax

from support import declined, emit, launches, module, normal
from tvm_ext import passes

op = relax.op


def fused(body, *inputs, **bounds):
    return passes.FuseHorizontally(**bounds)(relax.transform.LegalizeOps()(module(body, *inputs)))


def test_independent_kernels_of_any_shapes_share_a_launch(check_with_stock_tvm):
    arrays = x, y, z, empty = normal(4, 5), normal(3, 1, 7), normal(), normal(0, 2)
    mod = module(lambda x, y, z, e: [op.exp(x), op.sum(y, 2), op.abs(z), op.tanh(e)], *arrays)
    mod = relax.transform.LegalizeOps()(mod)
    [reason] = declined(passes.FuseHorizontally()(mod))  # a scalar's block has lost its loop
    assert reason.startswith("it is left as written: ")
    mod = passes.FuseHorizontally()(passes.RestoreUnitLoops()(mod))
    assert len(launches(mod)) == 1
    assert not declined(mod)
    check_with_stock_tvm(mod, arrays, [np.exp(x), y.sum(2), np.abs(z), empty])


def test_a_kernel_stays_behind_what_it_reads(check_with_stock_tvm):
    def body(x, y):
        a = emit(op.exp(x))
        b = emit(op.negative(a))
        c = emit(op.tanh(y))
        return b, op.abs(c), op.sum(b) + c

    x, y = normal(6), normal(9)
    mod = fused(body, x, y)
    assert [len(function.params) for function in launches(mod)] == [4, 4, 2, 3]
    check_with_stock_tvm(mod, [x, y], [-np.exp(x), abs(np.tanh(y)), np.tanh(y) - np.exp(x).sum()])


def test_a_dependence_through_an_operator_that_is_not_legalized(check_with_stock_tvm):
    mod = module(lambda x: op.negative(op.cumsum(op.exp(x), 0)), normal(6))
    mod = relax.transform.LegalizeOps({"relax.cumsum": lambda _builder, call: call})(mod)
    mod = passes.FuseHorizontally()(mod)
    assert len(launches(mod)) == 2
    check_with_stock_tvm(mod, [normal(6)], [-np.exp(normal(6)).cumsum()])


def test_symbolic_sizes(check_with_stock_tvm):
    types = [((tvm.ir.Var(name, "int64"), 3), "float32") for name in "mn"]
    mod = fused(lambda x, y: [op.exp(x), op.sum(y, 0)], *types)
    assert len(launches(mod)) == 1
    x, y = normal(2, 3), normal(11, 3)
    check_with_stock_tvm(mod, [x, y], [np.exp(x), y.sum(0)])


def test_the_bound_on_arguments(check_with_stock_tvm):
    arrays = [normal(size) for size in range(1, 8)]
    mod = fused(lambda *xs: [op.exp(x) for x in xs], *arrays, max_arguments=6)
    assert [len(function.params) for function in launches(mod)] == [6, 6, 2]
    assert set(declined(mod)) == {"an independent launch would have more than 6 arguments"}
    check_with_stock_tvm(mod, arrays, [np.exp(x) for x in arrays])


def test_a_shared_input_is_one_argument():
    mod = fused(lambda x: [op.exp(x), op.abs(x), op.tanh(x)], normal(5), max_arguments=4)
    assert [len(function.params) for function in launches(mod)] == [4]


def test_the_bound_on_members():
    mod = fused(lambda *xs: [op.abs(x) for x in xs], *(normal(size) for size in range(1, 71)))
    assert [len(function.params) for function in launches(mod)] == [2 * 64, 2 * 6]
    assert declined(mod) == ["an independent launch already has 64 members"]


def test_the_bound_on_memory(check_with_stock_tvm):
    """Each chain needs 4,000 bytes for a moment, and fusion makes those moments coincide."""

    def chains(*xs):
        return [emit(op.max(op.exp(x))) for x in xs]

    arrays = [normal(1000, seed=seed) for seed in range(6)]
    for bound, at_once in ((3999, 1), (8100, 3), (1 << 20, 6)):
        mod = fused(chains, *arrays, max_extra_bytes=bound)
        assert peak_temporaries(mod) == at_once
        reason = f"running earlier would hold more than {bound} extra bytes"
        assert (reason in declined(mod)) == (at_once < 6)
        check_with_stock_tvm(mod, arrays, [np.exp(x).max() for x in arrays])


def test_the_results_of_a_function_cost_no_extra_memory():
    arrays = [normal(1000, seed=seed) for seed in range(3)]
    mod = fused(lambda *xs: [op.exp(x) for x in xs], *arrays, max_extra_bytes=1)
    assert len(launches(mod)) == 1


def peak_temporaries(mod):
    """How many results of an exp exist at once."""
    alive = peak = 0
    for function in launches(mod):
        script = function.script()
        peak = max(peak, alive := alive + script.count("T.exp("))
        alive -= script.count("T.max(")
    return peak
