"""Symbolic sizes that turn out to be 1, equal or wrong only at run time."""

import itertools
import re

import numpy as np
import pytest
import tvm
from tvm import ir, relax, transform
from tvm.script import relax as R

import tvm_ext
from support import DEVICE, HOST, TARGET, build, emit, launches, module, normal
from tvm_ext import passes, relay_ops
from tvm_ext.pipeline import kernel_passes

cpu_only = pytest.mark.skipif(DEVICE != "llvm", reason="looks at code for the CPU")


def symbolic(*shapes, dtype="float32"):
    """Tensor types in whose shapes each letter is a symbol."""
    symbols = {}
    return [
        (
            [symbols.setdefault(x, ir.Var(x, "int64")) if x.isalpha() else int(x) for x in shape],
            dtype,
        )
        for shape in shapes
    ]


@pytest.fixture(scope="module")
def subtract():
    """Compiled once, with four independent sizes."""
    return build(module(relay_ops.subtract, *symbolic("ab", "cd")))


@pytest.mark.parametrize("full", [(3, 5), (2, 1003), (130, 517), (0, 4), (4, 0)])
def test_any_size_on_either_side_may_be_one(subtract, full):
    shapes = list(itertools.product(*({size, 1} for size in full)))
    for left, right in itertools.product(shapes, repeat=2):
        x, y = normal(*left), normal(*right, seed=1)
        np.testing.assert_array_equal(subtract(x, y)[0], x - y, strict=True)


@pytest.mark.parametrize(
    ("left", "right"), [([3, 4], [2, 4]), ([1, 4], [2, 900]), ([0, 4], [2, 4])]
)
def test_sizes_that_do_not_fit_are_named(subtract, left, right):
    message = f"subtract: shapes {left} and {right} do not broadcast"
    with pytest.raises(tvm_ext.Error, match=re.escape(message)):
        subtract(normal(*left), normal(*right))
    assert subtract(normal(2, 2), normal(2, 2))[0].tolist() == [[0, 0], [0, 0]]


def test_a_chain_is_one_check_and_one_kernel():
    mod = module(lambda x, y: relax.op.nn.relu(x + y) * x, *symbolic("n4", "m4"))
    with TARGET:
        check, kernel = launches(transform.Sequential(kernel_passes(TARGET))(mod))
    assert check.attrs["tvm_ext.rule"] == "check" != kernel.attrs["tvm_ext.rule"]


@cpu_only
def test_the_kernel_keeps_its_vectors():
    mod = module(relay_ops.subtract, *symbolic("n", "m"))
    executable = tvm.compile(mod, HOST, relax_pipeline=tvm_ext.get_pipeline(HOST))
    source = "".join(x.inspect_source("ll") for x in executable.mod.imports)
    assert len(re.findall(r"fsub[a-z ]* <\d+ x float>", source)) >= 3  # both, left, right
    assert "llvm.masked.gather" not in source


def test_relax_operators_and_their_readers():
    def body(x, y):
        return relax.op.sum(relax.op.nn.relu(relax.op.add(x, y)) / y, axis=0)

    run = build(module(body, *symbolic("n4", "m4")))
    for n, m in [(1, 6), (6, 1), (6, 6), (1, 0)]:
        x, y = normal(n, 4), normal(m, 4, seed=1)
        np.testing.assert_allclose(run(x, y)[0], (np.maximum(x + y, 0) / y).sum(0), rtol=1e-5)


def test_where_with_three_symbols():
    condition, *others = symbolic("k", "n", "m")
    run = build(module(relay_ops.where, (condition[0], "bool"), *others))
    for sizes in itertools.product([1, 203], repeat=3):
        c, x, y = (normal(size, seed=seed) for seed, size in enumerate(sizes))
        np.testing.assert_array_equal(run(c > 0, x, y)[0], np.where(c > 0, x, y), strict=True)
    with pytest.raises(tvm_ext.Error, match=r"where: shapes \[1\] and \[2\] and \[3\]"):
        run(np.array([True]), normal(2), normal(3))


def test_a_symbol_against_a_number_and_broadcast_to():
    def body(x, y, z):
        wide = relay_ops.broadcast_to(x, emit(relax.op.shape_of(z)), [0])
        return [relay_ops.mod(x, y), wide]

    run = build(module(body, *symbolic("n", "3", "m2")))
    y = normal(3, seed=1)
    for n, m in [(1, 3), (3, 3), (1, 5)]:
        rest, wide = run(x := normal(n), y, normal(m, 2))
        np.testing.assert_array_equal(rest, x % y, strict=True)
        np.testing.assert_array_equal(wide, np.broadcast_to(x[:, None], (m, 2)), strict=True)
    with pytest.raises(tvm_ext.Error, match=r"shapes \[2\] and \[(3|2, 2)\]"):
        run(normal(2), y, normal(2, 2))
    with pytest.raises(tvm_ext.Error, match=r"broadcast_to: shapes \[3\] and \[1, 2\]"):
        run(normal(3), y, normal(1, 2))


def test_the_gradient_checks_dout():
    def body(*tensors):
        return emit(relay_ops.elementwise_add_grad(*tensors))[1]

    run = build(module(body, *symbolic("k", "n", "m")))
    assert run(np.float32([1, 2]), normal(2), normal(1))[0].tolist() == [3]
    with pytest.raises(tvm_ext.Error, match=r"elementwise_add_grad: shapes \[2\] and \[1\] and"):
        run(normal(2), normal(1), normal(1))


def test_relax_operands_of_which_only_the_rank_is_known():
    builder = relax.BlockBuilder()
    x, y = (relax.Var(name, relax.TensorType(ndim=1, dtype="int32")) for name in "xy")
    with builder.function("main", [x, y]):
        builder.emit_func_output(relax.Tuple([builder.emit(relax.op.divide(x, y))]))
    run = build(builder.get())
    assert run(np.int32([7]), np.int32([2, 0, -1]))[0].tolist() == [3, 0, -7]
    with pytest.raises(tvm_ext.Error, match=r"divide: shapes \[2\] and \[3\]"):
        run(np.int32([1, 2]), np.int32([1, 2, 3]))


@cpu_only
def test_the_check_survives_stock_passes():
    mod = passes.Legalize()(module(relay_ops.max, *symbolic("n", "m")))
    mod = relax.transform.DeadCodeElimination()(relax.get_pipeline("zero")(mod))
    run = build(mod, "default")
    assert run(np.float32([2]), np.float32([1, 3]))[0].tolist() == [2, 3]
    with pytest.raises(tvm_ext.Error, match=r"max: shapes \[2\] and \[3\]"):
        run(normal(2), normal(3))


@cpu_only
def test_a_branch_that_is_not_taken_checks_nothing():
    @R.function
    def main(c: R.Tensor((), "bool"), x: R.Tensor(("n",), "int32"), y: R.Tensor(("m",), "int32")):
        if c:  # noqa: SIM108
            z = R.add(x, y)
        else:
            z = R.negative(x)
        return (R.maximum(z, x),)

    run = build(tvm.IRModule({"main": main}))
    assert run(np.array(False), np.int32([1, -2]), np.int32([1, 2, 3]))[0].tolist() == [1, 2]
    assert run(np.array(True), np.int32([1]), np.int32([-1, 2]))[0].tolist() == [1, 3]
