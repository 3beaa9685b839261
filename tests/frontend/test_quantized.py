"""The operators on 8-bit integers, which must be exact."""

import numpy as np
from frontend.batches import Fixed, case, check_all


def codes(dtype, *shape, seed=0):
    limits, generator = np.iinfo(dtype), np.random.default_rng([seed, *shape])
    return generator.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def integer_product(a, b, a_zero, b_zero):
    """By NumPy: onnxruntime lacks zero points for rows, and saturates on some processors."""
    rows = a_zero[:, None] if a_zero.ndim == 1 else a_zero
    want = (a.astype("i4") - rows) @ (b.astype("i4") - b_zero)
    return case("MatMulInteger", a, Fixed(b), a_zero, Fixed(b_zero)).giving(want)


def test_products_with_every_form_of_zero_point():
    a, b = codes("u1", 2, 5, 300), codes("i1", 300, 5)
    check_all(
        [
            integer_product(a, b, codes("u1"), codes("i1", 5)),
            integer_product(a[0], b, codes("u1", 5), codes("i1")),
            integer_product(a, codes("u1", 2, 300, 3), codes("u1", 2, 5, 1), codes("u1", 2, 1, 3)),
            case("MatMulInteger", a[0, 0], b).giving(a[0, 0].astype("i4") @ b),
        ]
    )


def test_convolutions_and_requantisation():
    x, w, zero = codes("u1", 2, 4, 6, 5), codes("u1", 6, 2, 3, 2), np.uint8(120)
    scales, window = np.linspace(0.01, 0.02, 6, dtype="f4"), {"group": 2, "pads": [1, 0, 2, 1]}
    source, result = (x, np.float32(0.05), zero), (np.float32(0.3), np.uint8(100))
    bias = codes("i2", 6).astype("i4")
    check_all(
        [
            case("ConvInteger", x, w, zero, np.uint8(3), strides=[2, 1], **window),
            case("QLinearConv", *source, Fixed(w), scales, zero, *result, bias, **window),
            case("QLinearMatMul", *source, codes("u1", 5, 6), scales, codes("u1", 6), *result),
            case("DynamicQuantizeLinear", x.astype("f4") / 7 - 9, outputs=3),
        ]
    )
