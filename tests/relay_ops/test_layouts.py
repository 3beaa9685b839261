"""Layout inference, alone and under TVM's ConvertLayout."""

import numpy as np
import pytest
from tvm import relax, topi

import tvm_ext
from support import build, emit, module, normal
from tvm_ext import relay_ops


def tensor(rank, dtype="float32"):
    return relax.Var("x", relax.TensorType([1] * rank, dtype))


@pytest.mark.parametrize(
    ("ranks", "layouts", "winner"),
    [
        ((4, 4), (None, None), None),
        ((4, 1), ("NCHW", None), "NCHW"),
        ((4, 4), (None, "NHWC"), "NHWC"),
        ((4, 5), ("NCHW", "NCHW16c"), "NCHW16c"),
        ((5, 1), ("NCHW16c", "C"), "NCHW16c"),
        ((4, 4), ("NHWC", "NCHW"), "NHWC"),
        ((5, 5), ("NCHW4c", "NCHW16c"), "NCHW4c"),
    ],
)
@pytest.mark.parametrize("axis", [-1, 0])
def test_the_layout_with_most_axes_wins(ranks, layouts, winner, axis):
    call = relay_ops.max(*map(tensor, ranks), axis=axis)
    assert relay_ops.max.infer_layout(call, layouts) == (winner, (winner, winner))


def test_the_winner_is_required_of_three_operands():
    call = relay_ops.where(tensor(4, "bool"), tensor(0), tensor(5))
    found = relay_ops.where.infer_layout(call, ["NCHW", None, "NCHW16c"])
    assert (found.output, found.inputs) == ("NCHW16c", ("NCHW16c",) * 3)


@pytest.mark.parametrize("out_layouts", [None, "NCHW16c"])
def test_broadcast_to_keeps_its_input_layout(out_layouts):
    call = relay_ops.broadcast_to(tensor(1), (1, 2, 3, 3, 16), [1], out_layouts)
    assert relay_ops.broadcast_to.infer_layout(call, ["C"]) == (out_layouts, ("C",))


@pytest.mark.parametrize(
    ("ranks", "layouts", "message"),
    [
        ((2, 4), ("NC", None), "rank 4 with no layout does not fit layout NC"),
        ((4, 4), ("NCHW16c", None), "does not describe an operand of rank 4"),
        ((4, 4), ("NHW16c", None), "splits an axis C that it does not have"),
        ((4, 4), ("NCHH", None), "not a list of distinct axes"),
        ((4, 4), ("NCHc", None), "not a list of distinct axes"),
        ((4, 4), ("NCHW",), "1 layouts were given"),
    ],
)
def test_wrong_layouts(ranks, layouts, message):
    with pytest.raises(tvm_ext.Error, match=rf"^max\(float32.*{message}"):
        relay_ops.max.infer_layout(relay_ops.max(*map(tensor, ranks)), layouts)


NHWC, BLOCKED = ["NHWC", "OHWI"], ["NCHW16c", "OIHW16i16o"]


def blocked_pointwise_conv(builder, call):
    """TVM converts a convolution to a blocked layout, but has no compute for one."""
    return builder.call_te(topi.einsum, "nchwi,ocyxij->nohwj", *call.args)


@pytest.mark.parametrize(
    ("layouts", "shape", "axis", "computed_as"),
    [
        (NHWC, (1, 32, 3, 5), -1, (1, 3, 5, 32)),
        (NHWC, (32,), 1, (1, 3, 5, 32)),
        (NHWC, (3, 5), -1, (1, 3, 5, 32)),
        (NHWC, (32, 3), 1, (1, 32, 3, 5)),
        (BLOCKED, (1, 32, 1, 1), -1, (1, 2, 3, 5, 16)),
        (BLOCKED, (5,), -1, (1, 2, 3, 5, 16)),
        (BLOCKED, (), -1, (1, 2, 3, 5, 16)),
        (BLOCKED, (1, 1, 3, 5), -1, (1, 32, 3, 5)),
        (BLOCKED, (32,), 1, (1, 32, 3, 5)),
    ],
)
def test_convert_layout_passes_through_where_it_can(layouts, shape, axis, computed_as):
    def body(x, w, y):
        return relay_ops.subtract(y, emit(relax.op.nn.conv2d(x, w)), axis=axis)

    x, w, y = normal(1, 16, 3, 5), normal(32, 16, 1, 1), normal(*shape)
    mod = relax.transform.ConvertLayout({"relax.nn.conv2d": layouts})(module(body, x, w, y))
    values = (binding.value for binding in mod["main"].body.blocks[0].bindings)
    [call] = [v for v in values if getattr(getattr(v, "op", 0), "name", "") == "tvm_ext.subtract"]
    assert tuple(map(int, call.ty.shape.values)) == computed_as
    if layouts == BLOCKED:
        mod = relax.transform.LegalizeOps({"relax.nn.conv2d": blocked_pointwise_conv})(mod)
    padded = y if axis == -1 else y.reshape(shape + (1,) * (4 - axis - y.ndim))
    want = padded - np.einsum("nchw,oc->nohw", x, w[..., 0, 0])
    np.testing.assert_allclose(build(mod)(x, w, y)[0], want, atol=1e-5, strict=True)
