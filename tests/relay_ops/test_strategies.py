"""Choosing among implementations, and adding operators."""

import numpy as np
import pytest
from tvm import te, tirx, topi, transform

import tvm_ext
from support import DEVICE, TARGET, build, const, evaluate, launches, module, normal, parse
from tvm_ext import passes, relay_ops
from tvm_ext.pipeline import kernel_passes
from tvm_ext.relay_ops import register_implementation, register_operator

pytestmark = pytest.mark.usefixtures("scratch_table")


def marked(number):
    """A compute whose result tells that it was chosen."""
    return lambda x, y: te.compute(x.shape, lambda *at: tirx.const(number, str(x.dtype)))


def chosen(*dtypes):
    arrays = [np.ones(1, dtype) for dtype in dtypes]
    results = evaluate(lambda *xs: [relay_ops.elementwise_add(x, x) for x in xs], *arrays)
    return [x.item() for x in results]


def kernels(mod):
    with TARGET:
        return launches(transform.Sequential(kernel_passes(TARGET))(mod))


def test_the_highest_priority_wins_and_the_latest_among_equals():
    register_implementation("elementwise_add", marked(5), priority=5)
    assert chosen("float32") == [2]
    for number, priority in [(30, 30), (31, 30), (20, 20)]:
        register_implementation(relay_ops.elementwise_add, marked(number), priority=priority)
    assert chosen("float32") == [31]


def test_a_condition_decides_call_by_call():
    register_implementation(
        "elementwise_add", marked(7), condition=lambda call: str(call.ty.dtype) == "int32"
    )
    assert chosen("float32", "int32") == [2, 7]


def test_an_implementation_is_used_only_on_its_target():
    register_implementation("elementwise_add", marked(71), target="llvm")
    register_implementation("elementwise_add", marked(72), target="cuda")
    assert chosen("int32") == [{"llvm": 71, "cuda": 72}[DEVICE]]
    mod = module(relay_ops.elementwise_add, np.int32([1]), np.int32([1]))
    assert "= 72" in passes.Legalize({"kind": "cuda", "arch": "sm_80"})(mod).script()


def test_an_implementation_gets_broadcast_operands_and_the_attributes():
    seen = []

    def exact(x, y, **attributes):
        seen.append(([list(map(int, tensor.shape)) for tensor in (x, y)], attributes))
        return topi.equal(x, y)

    register_implementation("isclose", exact)
    x, y = np.float32([[1], [2]]), np.float32([1, 2, 3])
    assert (evaluate(lambda a, b: relay_ops.isclose(a, b, atol=9), x, y)[0] == (x == y)).all()
    assert seen == [([[2, 3], [2, 3]], {"rtol": 1e-5, "atol": 9, "equal_nan": False})]


def test_an_implementation_may_return_an_operand():
    register_implementation("max", lambda x, y: y)
    [got] = evaluate(relay_ops.max, np.int32([5, 6]), np.int32([1, 2]))
    assert got.tolist() == [1, 2]


def test_an_implementation_with_its_own_schedule_is_left_alone():
    def total(x, y):
        return te.compute(x.shape, lambda *at: x(*at) + y(*at), name="total")

    def in_sevens(schedule):
        loop = schedule.fuse(*schedule.get_loops(schedule.get_sblock("total")))
        outer, inner = schedule.split(loop, [None, 7])
        if DEVICE == "cuda":
            schedule.bind(outer, "blockIdx.x")
            schedule.bind(inner, "threadIdx.x")
        else:
            schedule.unroll(inner)

    register_implementation("elementwise_add", total, schedule=in_sevens)
    x, y = normal(4, 9), normal(9)
    mod = module(lambda a, b: (a + b) * a, x, y)
    own, _ = kernels(mod)
    assert "T.int64(7)" in own.script() and "alloc_buffer" not in own.script()
    np.testing.assert_array_equal(build(mod)(x, y)[0], (x + y) * x)


def test_a_new_operator_broadcasts_and_is_fused():
    gap = register_operator("squared_distance", lambda x, y: (x - y) * (x - y))
    assert relay_ops.squared_distance is gap
    x, y = normal(6, 35), normal(6)
    mod = module(lambda a, b: gap(a * const(2), b, axis=0) + a, x, y)
    assert len(kernels(mod)) == 1
    np.testing.assert_allclose(build(mod)(x, y)[0], (2 * x - y[:, None]) ** 2 + x, atol=1e-5)


def test_a_new_operator_has_its_own_dtypes_and_operand_count():
    inside = register_operator(
        "inside", lambda x, low, high: tirx.all(low <= x, x < high), dtypes=["int8"], result="bool"
    )
    [got] = evaluate(inside, np.int8([0, 1, 2]), np.int8([1]), np.int8([[2], [3]]))
    np.testing.assert_array_equal(got, [[False, True, False], [False, True, True]], strict=True)
    with pytest.raises(tvm_ext.Error, match=r"^inside\(float32.* is float32; it takes int8"):
        module(inside, *[normal(1)] * 3)


def test_a_new_operator_is_computed_as_written():
    absorbed = register_operator("absorbed", lambda x, y: (x + y) - y)
    patched = register_operator("patched", lambda x, y: tirx.Select(x != x, y, x))
    not_less = register_operator("not_less", lambda x, y: tirx.Not(x < y), result="bool")
    quotient = register_operator("quotient", lambda x, y: x // y)
    x, y = np.float32([1, np.nan]), np.float32([1e20, 2])
    results = evaluate(
        lambda a, b, i, j: [absorbed(a, b), patched(a, b), not_less(a, b), quotient(i, j)],
        *(x, y, np.int32([-7, 1]), np.int32([2, 0])),
    )
    for got, want in zip(results, [[0, np.nan], [1, 2], [False, True], [-4, 0]], strict=True):
        np.testing.assert_array_equal(got, want)


def test_a_new_operator_keeps_its_product_with_zero():
    zeroed = register_operator("zeroed", lambda x: tirx.Mul(x, tirx.const(0, x.ty)))
    np.testing.assert_array_equal(evaluate(zeroed, np.float32([np.inf, 1]))[0], [np.nan, 0])


def test_a_new_operator_stands_for_an_onnx_one():
    model = parse("g (float[2, 1] x, float[2] y) => (float[2, 2] z) { z = com.example.Gap(x, y) }")
    model.opset_import.add(domain="com.example", version=1)
    register_operator("gap", lambda x, y: tirx.abs(x - y), onnx="com.example.Gap")
    x, y = normal(2, 1), normal(2)
    got = tvm_ext.compile(model, DEVICE).run({"x": x, "y": y})["z"]
    np.testing.assert_array_equal(got, abs(x - y), strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compute": lambda x, y: topi.sum(x)}, "must give a TE tensor like"),
        ({"compute": lambda x, y: topi.less(x, y)}, "must give a TE tensor like"),
        ({"compute": lambda x, y: None}, "must give a TE tensor like"),
        ({"compute": lambda x: x}, "the compute of implementation 'mine' raised TypeError"),
        ({"compute": topi.add, "schedule": lambda s: 1 / 0}, "the schedule of .* ZeroDivision"),
    ],
)
def test_a_faulty_implementation_is_named(options, message):
    register_implementation("max", name="mine", **options)
    with pytest.raises(tvm_ext.Error, match=rf"^max\(float32\[2\], float32\[2\]\): .*{message}"):
        passes.Legalize()(module(relay_ops.max, normal(2), normal(2)))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: register_operator("max", tirx.hypot), "already registered"),
        (lambda: register_operator("elementwise_add_grad", tirx.hypot), "already registered"),
        (lambda: register_operator("a b", tirx.hypot), "must be an identifier"),
        (lambda: register_operator("f", tirx.hypot, dtypes=["float"]), "'float' is not one of"),
        (lambda: register_operator("f", lambda *xs: xs[0]), "one parameter for each operand"),
        (lambda: register_operator("f", tirx.hypot, onnx="Add"), "Add is elementwise_add"),
        (lambda: register_implementation("plus", topi.add), "no operator 'plus'"),
        (lambda: register_implementation("max", topi.add, target="gpu"), "a kind such as"),
        (lambda: register_implementation("max", topi.add, condition=True), "must be functions"),
        (lambda: register_implementation("max", topi.add, priority="high"), "must be an integer"),
    ],
)
def test_a_wrong_registration(attempt, message):
    with pytest.raises(tvm_ext.Error, match=message):
        attempt()
