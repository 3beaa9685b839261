"""Schedule, applied alone to modules that stock TVM has legalized."""

import numpy as np
from tvm import relax, topi

from support import HOST, const, declined, launches, module, normal
from tvm_ext import passes

op = relax.op


def legalized(body, *inputs):
    return relax.transform.LegalizeOps()(module(body, *inputs))


def rules(mod):
    return [str(function.attrs["tvm_ext.rule"]) for function in launches(mod)]


def test_each_function_names_its_rule(check_with_stock_tvm):
    x, w = normal(9, 20), normal(20, 35)

    def body(x):
        scanned = relax.BlockBuilder.current().emit_te(topi.cumsum, x, 1)
        return scanned, op.exp(x), op.sum(x, 1), op.matmul(x, const(w))

    mod = passes.Schedule(HOST)(legalized(body, x))
    assert rules(mod) == ["general", "elementwise", "reduction", "matmul"]
    assert "matmul rule: there is no sum of products" in declined(mod)
    assert any(reason.startswith("it is left as written: ") for reason in declined(mod))
    check_with_stock_tvm(mod, [x], [x.cumsum(1), np.exp(x), x.sum(1), x @ w])


def test_it_takes_what_stock_fusion_makes(check_with_stock_tvm):
    x, bias = normal(6, 37), normal(37)
    mod = legalized(lambda x, bias: op.sum(op.tanh(x + bias), 1), x, bias)
    for step in ("AnnotateTIROpPattern", "FuseOps", "FuseTIR"):
        mod = getattr(relax.transform, step)()(mod)
    mod = passes.Schedule(HOST)(mod)
    assert rules(mod) == ["reduction"]
    check_with_stock_tvm(mod, [x, bias], [np.tanh(x + bias).sum(1)])


def test_scheduling_twice_is_harmless(check_with_stock_tvm):
    x = normal(6, 37)
    mod = passes.Schedule(HOST)(passes.Schedule(HOST)(legalized(op.exp, x)))
    assert rules(mod) == ["elementwise"]
    check_with_stock_tvm(mod, [x], [np.exp(x)])


def test_threads_only_where_the_work_pays_for_them():
    mod = legalized(lambda x, y: [x + x, y + y], normal(1000), ((1000, 1000), "float32"))
    small, large = launches(passes.Schedule(HOST)(mod))
    assert "T.parallel" not in small.script()
    assert large.script().count("T.parallel") == 1


def test_independent_members_share_one_parallel_region():
    types = [(shape, "float32") for shape in ((500, 300), (7,), (90, 41, 30))]
    mod = legalized(lambda x, y, z: [op.exp(x), op.abs(y), op.sum(z, 2)], *types)
    [function] = launches(passes.Schedule(HOST)(passes.FuseHorizontally()(mod)))
    assert function.script().count("T.parallel") == 1
