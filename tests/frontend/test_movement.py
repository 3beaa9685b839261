"""Operators that move data or slide windows, against onnxruntime."""

import numpy as np
import pytest

HUGE = 2**63 - 1


@pytest.mark.parametrize(
    ("start", "end", "step"),
    [(1, HUGE, 2), (-1, -HUGE, -1), (9, 0, -3), (-9, -HUGE, -1), (1, 4, -2), (0, 5, 2**40)],
)
def test_slice(check, random, start, end, step):
    check("Slice", random(2, 5), [start], [end], [-1], [step])


def test_attributes_of_old_opsets(check, random):
    x = random(1, 4, 3)
    check("Slice", x, opset=9, starts=[1], ends=[-1], axes=[1])
    check("Split", x, opset=11, axis=1, split=[1, 3], dtypes=["float32"] * 2)
    check("Squeeze", x, opset=11)
    check("Unsqueeze", x, opset=11, axes=[-1, 0])
    check("Pad", x, opset=10, pads=[0, 1, 0, 0, 0, 2], value=1.5)


def test_shapes(check, random):
    check("Split", random(7), num_outputs=3, dtypes=["float32"] * 3)
    check("Reshape", random(2, 3, 4), [0, -1])
    check("Reshape", random(0, 3), [3, 0], allowzero=1)
    check("Concat", random(2, 0), random(2, 3), random(2, 1), axis=-1)
    check("Tile", random(2, 1, 3), [2, 3, 1])
    check("Expand", random(3, 1), [2, 1, 4])
    check("Range", np.array(9), np.array(-2), np.array(-3))


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad(check, random, mode):
    check("Pad", random(3, 5), [2, -1, 1, 2], opset=19, mode=mode)


def test_indexing(check, random):
    x, indices = random(3, 4), np.array([[2, 0], [1, 3]])
    check("Gather", x, indices, axis=1)
    check("GatherElements", x, indices, axis=1)
    check("GatherND", x, indices)
    check("ScatterElements", x, indices, random(2, 2), axis=1, reduction="add")
    check("ScatterND", x, indices, random(2))
    check("OneHot", indices - 2, np.array(3), np.float32([1, 5]), axis=0, dtypes=["float32"])
    check("Trilu", x, np.array(1), upper=0)


@pytest.mark.parametrize(
    "attributes",
    [
        {"auto_pad": "SAME_LOWER", "strides": [2, 3]},
        {"pads": [1, 0, 2, 1], "strides": [2, 2], "ceil_mode": 1},
        {"pads": [1, 1, 1, 1], "dilations": [2, 1]},
    ],
)
def test_pools(check, random, attributes):
    x, window = random(2, 2, 6, 7), {"kernel_shape": [3, 2], "opset": 19, **attributes}
    check("MaxPool", x, dtypes=["float32", "int64"], **window)
    check("AveragePool", x, **window)
    check("AveragePool", x, count_include_pad=1, **window)


@pytest.mark.parametrize(
    "attributes",
    [{"auto_pad": "SAME_LOWER", "strides": [2, 1]}, {"pads": [1, 0, 2, 3], "dilations": [2, 1]}],
)
def test_convolutions(check, random, attributes):
    x = random(1, 4, 5, 6)
    check("Conv", x, random(6, 2, 3, 2), random(6), group=2, **attributes)
    check("ConvTranspose", x, random(4, 3, 3, 2), random(6), group=2, **attributes)


@pytest.mark.parametrize(
    "attributes",
    [
        {
            "mode": "nearest",
            "nearest_mode": "floor",
            "coordinate_transformation_mode": "asymmetric",
        },
        {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
        {"mode": "linear", "antialias": 1},
        {"mode": "cubic", "exclude_outside": 1},
    ],
)
def test_resize(check, random, attributes):
    check("Resize", random(1, 2, 10, 5), None, np.float32([1, 1, 0.7, 1.5]), **attributes)
