"""A mistake fails at the call, with the operator and its operands in the message."""

import pytest
from tvm import ir, relax

import tvm_ext
from support import module, normal
from tvm_ext import relay_ops as ops


def tensor(*shape, dtype="float32"):
    return relax.Var("x", relax.TensorType(list(shape), dtype))


ROW, MATRIX, INTEGERS = tensor(3), tensor(2, 3), tensor(3, dtype="int32")
FLAGS = tensor(3, dtype="bool")
NO_SHAPE = relax.Var("x", relax.TensorType(ndim=1, dtype="float32"))
MISTAKES = {
    "elementwise_add(float32[3], int32[3]): the operands must have the same dtype": (
        lambda: ops.elementwise_add(ROW, INTEGERS)
    ),
    "bitwise_and(int32[3], float32[3]): operand 2 is float32; it takes bool, integers": (
        lambda: ops.bitwise_and(INTEGERS, ROW)
    ),
    "subtract(bool[3], bool[3]): operand 1 is bool": lambda: ops.subtract(FLAGS, FLAGS),
    "isclose(int32[3], int32[3]): operand 1 is int32": lambda: ops.isclose(INTEGERS, INTEGERS),
    "where(float32[3], float32[3], float32[3]): operand 1 is float32; it takes bool": (
        lambda: ops.where(ROW, ROW, ROW)
    ),
    "max(float32[2, 3], float32[n, 2]): sizes 2 and 3 do not broadcast": (
        lambda: ops.max(MATRIX, tensor(ir.Var("n", "int64"), 2))
    ),
    "min(float32[2, 3], float32[2]): sizes 2 and 3": lambda: ops.min(
        ops.max(MATRIX, ROW), tensor(2)
    ),
    "max(float32[2, 3], float32[3]): axis must be -1 or from 0 to the rank difference, 1, not 2": (
        lambda: ops.max(MATRIX, ROW, axis=2)
    ),
    "min(float32[2, 3], float32[3]): axis must be -1": lambda: ops.min(MATRIX, ROW, axis=-2),
    "where(bool[], float32[2, 3], float32[3]): axis must be -1 or from 0 to the rank diff": (
        lambda: ops.where(tensor(dtype="bool"), MATRIX, ROW, axis=2)
    ),
    "max: axis must be an integer, not 0.5": lambda: ops.max(MATRIX, ROW, axis=0.5),
    "max takes 2 Relax tensors, not (Var)": lambda: ops.max(ROW),
    "max takes 2 Relax tensors, not (Var, float)": lambda: ops.max(ROW, 0.0),
    "max has no attribute 'rtol'": lambda: ops.max(ROW, ROW, rtol=1),
    'max(R.Tensor(dtype="float32", ndim=1), float32[3]): operands must be tensors whose shape': (
        lambda: ops.max(NO_SHAPE, ROW)
    ),
    "isclose: rtol must be a number, not 'tight'": lambda: ops.isclose(ROW, ROW, rtol="tight"),
    "broadcast_to(float32[2, 3]): rank 2 cannot": lambda: ops.broadcast_to(MATRIX, [3]),
    "broadcast_to(float32[3]): sizes 3 and 1": lambda: ops.broadcast_to(ROW, [1]),
    "broadcast_to(float32[3]): broadcast_axes needs one": lambda: ops.broadcast_to(ROW, [3], []),
    "broadcast_to(float32[3]): broadcast_axes [1] is out": lambda: ops.broadcast_to(ROW, [3], [1]),
    "broadcast_to: out_shape [-1, 3] has a negative": lambda: ops.broadcast_to(ROW, [-1, 3]),
    "broadcast_to: out_shape must be a list": lambda: ops.broadcast_to(ROW, 3),
    "broadcast_to: a size must be an integer, not 1.5": lambda: ops.broadcast_to(ROW, [1.5, 3]),
    "elementwise_add_grad(float32[3], float32[2, 3], float32[3]): dout must have the rank": (
        lambda: ops.elementwise_add_grad(ROW, MATRIX, ROW)
    ),
    "elementwise_add_grad(float32[3], float32[1], float32[]): dout must have the shape": (
        lambda: ops.elementwise_add_grad(ROW, tensor(1), tensor())
    ),
    "elementwise_add_grad(bool[3], float32[3], float32[3]): dout must hold numbers": (
        lambda: ops.elementwise_add_grad(FLAGS, ROW, ROW)
    ),
    "add_n takes Relax tensors as separate arguments, not ()": ops.add_n,
    "max_n takes Relax tensors as separate arguments, not (list)": lambda: ops.max_n([ROW, ROW]),
    "mean_n(int32[3], int32[3]): the operands must be floats": lambda: ops.mean_n(*[INTEGERS] * 2),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    with pytest.raises(tvm_ext.Error) as caught:
        MISTAKES[message]()
    assert str(caught.value).startswith(message)


def test_a_mistake_that_shows_only_when_the_call_is_emitted():
    with pytest.raises(tvm_ext.Error, match=r"^max\(float32\[2\], float32\[3\]\)"):
        module(lambda a, b: ops.max(relax.op.exp(a), b), normal(2), normal(3))


def test_an_unknown_operator():
    assert not hasattr(ops, "plus")
    assert set(ops.TABLE) <= set(ops.__all__) <= set(dir(ops))
