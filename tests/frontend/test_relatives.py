"""The faults of tests/data/cases in other ranks, dtypes, axes and opsets, against onnxruntime."""

import numpy as np
import pytest
from frontend.batches import Fixed, case, check_all

from support import normal

pytestmark = pytest.mark.slow

NAN, INF, FAR = np.nan, np.inf, np.iinfo(np.int64).max
ints = np.int64


def whole(*shape, dtype="i4"):
    return (normal(*shape) * 5).astype(dtype)


def functions():
    for dtype, large in (("f2", 6e4), ("f4", 3e38), ("f8", 1e300)):
        x = np.array([-large, -20, -1e-3, 0, 1, 100, large, INF, -INF, NAN], dtype)
        wide = x.astype("f8")
        yield case("Asinh", x).giving(np.arcsinh(wide).astype(dtype))
        yield case("Acosh", abs(x) + 1).giving(np.arccosh((abs(x) + 1).astype("f8")).astype(dtype))
        yield case("Softplus", x).giving(np.logaddexp(wide, 0).astype(dtype))
        yield case("Sign", Fixed(x)).giving(np.sign(x))
        yield case("Relu", x).giving(np.maximum(x, 0))
        yield case("Clip", x, None, x[4]).giving(np.minimum(x, 1))
        yield case("Max", x, x[::-1], Fixed(x[3])).giving(np.maximum(np.maximum(x, x[::-1]), 0))
        yield case("IsInf", x, detect_positive=0).giving(x == -INF)


def arithmetic():
    for dtype in ("i1", "i2", "i4", "i8"):
        x, y = np.array([[-7], [7], [-128], [0]], dtype), np.array([2, -3, 127], dtype)
        yield case("Div", x, Fixed(y)).giving(np.trunc(x / y).astype(dtype))
        yield case("Mod", Fixed(x), y).giving(x % y)
        yield case("Mod", x, y, fmod=1).giving(np.fmod(x, y))
    yield case("Pow", ints([3, -2, 0]), np.int32([39, 5, 0])).giving(ints([3**39, -32, 1]))
    yield case("Pow", np.int32([4, 9, 2]), np.float32([0.5, 1.5, 10]))
    yield case("Pow", normal(2, 3, dtype="f8"), Fixed(ints([-2, 0, 3])))
    yield case("Pow", normal(3, dtype="f2"), Fixed(np.float32(2)))
    yield case("PRelu", normal(2, 3, 3, 3), normal(3, 1, 1))
    yield case("PRelu", whole(2, 3), Fixed(np.int32(2))).giving(
        np.where(whole(2, 3) < 0, whole(2, 3) * 2, whole(2, 3))
    )
    yield case("Sum", normal(2, 1, 1), normal(3, 1), normal(0))
    yield case("Mean", normal(2, 1), normal(), normal(1, 1, 3))
    yield case("Where", normal(2, 1, 1) > 0, whole(3, 1, dtype="i8"), whole(4, dtype="i8"))


def reductions():
    empty, x = normal(2, 0, 3), np.float64([[1, NAN, 2], [INF, 1, 0], [-INF, -INF, -INF]])
    for name in ("Sum", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp", "Max", "Min"):
        yield case(f"Reduce{name}", empty, ints([-2]), keepdims=0)
        yield case(f"Reduce{name}", abs(normal(2, 3, 4)), ints([2, 0]))
    yield case("ReduceL2", normal(4), ints([]), noop_with_empty_axes=1).giving(abs(normal(4)))
    yield case("ReduceMin", x, Fixed([1])).giving(x.min(1, keepdims=True))
    yield case("ReduceLogSumExp", x, Fixed([1]), keepdims=0).giving(np.float64([NAN, INF, -INF]))
    yield case("ReduceMax", empty.astype("i1"), Fixed([1])).giving(np.full((2, 1, 3), -128, "i1"))
    yield case("ReduceMin", empty > 0, Fixed([1])).giving(np.ones((2, 1, 3), bool))
    yield case("ReduceMean", whole(3, 5), Fixed([1]))
    yield case("ReduceSum", normal())
    yield case("ArgMin", whole(3, 9, 2), axis=-2, select_last_index=1)
    yield case("CumSum", whole(2, 70, 3, dtype="i8"), np.int32(-2), exclusive=1, reverse=1)
    yield case("CumSum", normal(5, 2, dtype="f8"), Fixed(ints([0])), reverse=1)
    yield case("TopK", whole(7, 3), ints([4]), axis=0, largest=0, outputs=2)
    yield case("TopK", normal(2, 300, 2), Fixed([3]), axis=-2, outputs=2)


def movements():
    x = whole(4, 1, 5)
    for bounds in ((-1, -FAR, -1), (FAR, -9, -2), (1, 3, -1), (-9, -9, -1), (3, FAR, 4), (9, 2, 1)):
        want = x[..., np.arange(5)[slice(*bounds)]] if bounds[0] != -9 else x[..., :1]
        start, stop, step = (ints([n]) for n in bounds)
        yield case("Slice", x, start, stop, ints([-1]), step).giving(want)
    yield case("Slice", x, *map(np.int32, ([-1, 1], [0, 99], [2, 0], [-3, 2])))
    yield case("Split", x, ints([0, 2, 3]), axis=-1, outputs=3)
    yield case("Split", x > 0, axis=2, num_outputs=3, outputs=3)
    yield case("Reshape", x, ints([0, -1, 1]))
    yield case("Reshape", whole(0, 3), ints([3, 0, 2]), allowzero=1)
    yield case("Expand", x, ints([2, 1, 3, 1]))
    yield case("Expand", x, Fixed([0, 1]))
    yield case("Expand", normal(), ints([]))
    yield case("Squeeze", x)
    yield case("Unsqueeze", x, ints([-1, 0]))
    yield case("Tile", x, ints([2, 0, 1]))
    yield case("Pad", x, ints([2, -1, 1, 3]), None, ints([-1, 0]), mode="edge")
    yield case("Pad", x, ints([1, 0, 4, 2, 0, 3]), mode="reflect")
    yield case("Gather", x, np.int32([[-5, 4], [0, -1]]), axis=-1)
    yield case("GatherElements", x, ints([[[-4, 3]]]))
    yield case("GatherND", x, ints([[-1, -5]] * 4), batch_dims=1)
    yield case("ScatterND", x, ints([[-1, 0], [3, 0]]), whole(2, 5), reduction="max")
    yield case("OneHot", np.float32([[-1, 7], [2, 0]]), np.float32([3]), np.float32([2, 5]), axis=1)
    yield case("Trilu", normal(2, 3, 4), ints(-1), upper=0)


def products():
    yield case("MatMul", normal(2, 1, 3, 0), normal(4, 0, 2)).giving(np.zeros((2, 4, 3, 2), "f4"))
    yield case("MatMul", whole(3), whole(2, 1, 3, 4))
    yield case("MatMul", normal(1, 2, 3, 4, dtype="f8"), normal(5, 1, 4, 1, dtype="f8"))
    yield case("Gemm", normal(0, 2), normal(0, 3), normal(3), transA=1, beta=2.0)
    yield case("Conv", normal(1, 1, 7), Fixed(normal(1, 1, 2)), auto_pad="SAME_LOWER", strides=[2])
    yield case("Conv", normal(2, 2, 3, 4, 1), normal(4, 1, 2, 2, 1), normal(4), group=2)
    for options in (
        {"output_shape": [9], "strides": [2]},
        {"auto_pad": "SAME_LOWER", "strides": [2]},
        {"pads": [3, 1], "strides": [3], "dilations": [2], "output_padding": [1], "group": 2},
    ):
        yield case("ConvTranspose", normal(1, 2, 4), normal(2, 3, 3), **options)


def windows():
    x = normal(2, 2, 5, 4)
    lower = {"auto_pad": "SAME_LOWER", "kernel_shape": [2, 3], "strides": [2, 1]}
    yield case("AveragePool", x, count_include_pad=1, **lower)
    yield case("LpPool", x, p=3, **lower)
    yield case("MaxPool", x, storage_order=1, outputs=2, **lower)
    yield case("MaxPool", whole(1, 2, 9, dtype="i1"), kernel_shape=[2], dilations=[3], outputs=2)
    yield case("MaxPool", x[None], kernel_shape=[2] * 3, strides=[2] * 3, ceil_mode=1, outputs=2)
    for mode in ("nearest", "linear", "cubic"):
        yield case("Resize", x, None, np.float32([1, 1, 1.7, 0.6]), mode=mode)
    yield case("Resize", whole(3, 2), None, None, ints([7]), axes=[0], nearest_mode="ceil")
    corners = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    yield case("Resize", normal(3, 2, 4), None, None, Fixed([5, 1, 3]), **corners)
    for mode in ("linear", "nearest", "cubic"):
        yield case("GridSample", x, normal(2, 3, 2, 2), mode=mode, padding_mode="reflection")


def norms():
    x = normal(2, 4, 3)
    yield case("LayerNormalization", x, normal(3), normal(4, 1), axis=1, outputs=3)
    yield case("LayerNormalization", x.astype("f2"), normal(3, dtype="f2"), outputs=2)
    yield case("GroupNormalization", x, normal(4), normal(4), num_groups=2)
    yield case("InstanceNormalization", x, normal(4), normal(4))
    yield case("RMSNormalization", x, normal(4, 3), axis=-2)
    yield case("LpNormalization", x * np.float32([0, 1, 1]), axis=1, p=1)
    yield case("LRN", normal(1, 5, 2, 2), size=3)
    q, k, angles = normal(2, 4, 3, 8), normal(2, 2, 5, 8), normal(9, 2)
    yield case("Attention", q, k, k * 2, normal(3, 5), softcap=2.0)
    yield case("Attention", q, k[:, :, :3], k[:, :, 2:], None, k, k, is_causal=1, outputs=3)
    positions = ints([[0, 8, 2], [1, 1, 5]])
    yield case("RotaryEmbedding", q, angles, -angles, positions, rotary_embedding_dim=4)


def opset_9():
    x = normal(2, 3, 4)
    yield case("Slice", x, starts=[1, -9], ends=[FAR, -1], axes=[2, 1])
    yield case("Pad", x, pads=[0, 1, -1, 0, 2, 1], value=3.0)
    yield case("Clip", x, max=0.5)
    yield case("Split", x, split=[1, 3], axis=2, outputs=2)
    yield case("Squeeze", x[:, :1], axes=[1])
    yield case("ReduceSum", x, axes=[0, 2], keepdims=0)
    yield case("TopK", x, k=2, axis=1, outputs=2)
    yield case("Scatter", x, ints([[[1, 0]]]), normal(1, 1, 2))
    yield case("BatchNormalization", x, *(abs(normal(3, seed=n)) for n in range(4)))
    yield case("Dropout", x, ratio=0.3)
    for name in ("Softmax", "LogSoftmax", "Hardmax"):
        yield case(name, x)
    for mode in ("nearest", "linear"):
        yield case("Upsample", x[None], np.float32([1, 1, 1.5, 2]), mode=mode)


def opset_11():
    x, none = normal(1, 2, 3, 4), np.float32([])
    yield case("Resize", x, none, none, ints([1, 2, 5, 3]), mode="linear")
    shifted = {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
    yield case("Resize", x, none, np.float32([1, 1, 2, 0.7]), **shifted)
    yield case("DepthToSpace", x.reshape(1, 4, 3, 2), blocksize=2, mode="CRD")
    yield case("RoiAlign", x, np.float32([[0, 0, 3, 2]]), ints([0]), output_width=2)
    yield case("Range", *np.float32([5, -1, -0.7]))
    yield case("Unsqueeze", x, axes=[-1, 1])


FAMILIES = dict.fromkeys([functions, arithmetic, reductions, movements, products, windows], 21)
FAMILIES |= {norms: 23, opset_9: 9, opset_11: 11}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("family", FAMILIES)
def test_relatives(family, dynamic):
    with np.errstate(all="ignore"):
        cases = list(family())
    check_all(cases, FAMILIES[family], dynamic)
