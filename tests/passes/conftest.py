import numpy as np
import pytest

from support import HOST, build


@pytest.fixture
def check_with_stock_tvm():
    """Compares a module with NumPy's values, built by a pipeline that has none of our passes."""

    def check(mod, arrays, expected):
        for got, want in zip(build(mod, "default", HOST)(*arrays), expected, strict=True):
            assert got.shape == want.shape
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)

    return check
