"""Small models of kinds that people have reported as miscompiled or refused."""

import json
from pathlib import Path

import numpy as np
import pytest

import tvm_ext
from support import DEVICE

CASES = sorted((Path(__file__).parent / "data" / "cases").glob("*.onnxtxt"))

# The recorded output comes from float32 E[x²] - E[x]², which cancels to a variance of 0 where the
# true one is 3.25. These are the values of the operator's definition.
CORRECTED = {
    "groupnorm_large_mean": {
        "y": np.float32(
            [[[-0.5, 0.5], [-2.5, 2.5]]] / np.sqrt(3.25 + 1e-5) * [[1], [2]] + [[0], [1]]
        )
    }
}


def arrays(records):
    return {
        name: np.array(record["values"], record["dtype"]).reshape(record["shape"])
        for name, record in records.items()
    }


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path):
    case = json.loads(path.with_suffix(".json").read_text())
    outputs = tvm_ext.compile(path, DEVICE).run(arrays(case["inputs"]))
    expected = CORRECTED.get(path.stem) or arrays(case["outputs"])
    assert list(outputs) == list(expected)
    for name, want in expected.items():
        if want.dtype.kind == "f":
            np.testing.assert_allclose(outputs[name], want, rtol=1e-3, atol=1e-4, strict=True)
        else:
            np.testing.assert_array_equal(outputs[name], want, strict=True)
