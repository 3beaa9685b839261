"""ONNX's node tests on plain tensors. Each passes, or else is listed in refusals.txt.

The list can only shrink: a case that it names must be refused, and any other must pass.
"""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import tvm_ext
import tvm_ext.backend
from support import DEVICE

pytestmark = pytest.mark.slow

# Building the cases takes seconds, which collection must not pay; so a test is a share of them.
SHARES = 64
PLAIN = "BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 FLOAT16 FLOAT DOUBLE"
PLAIN_TYPES = set(map(onnx.TensorProto.DataType.Value, PLAIN.split()))
LINES = Path(__file__).with_name("refusals.txt").read_text().splitlines()
REFUSALS = {line for line in LINES if line and not line.startswith("#")}

# ONNX leaves the generator open, and these store one draw from NumPy's.
DRAWN = re.compile(r"test_bernoulli.*|test_training_dropout(_default)?(_mask)?")
# These store the rounding noise of a float32 transform, twice their own tolerance, for a zero.
NOISY = re.compile(r"test_dft_inverse(_opset19)?")


@pytest.fixture(scope="session")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(filter(is_plain, load_model_tests(kind="node")), key=lambda case: case.name)


def is_plain(case):
    graph = case.model.graph
    return all(x.type.tensor_type.elem_type in PLAIN_TYPES for x in (*graph.input, *graph.output))


def arrays(values):
    return [
        onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
        for x in values
    ]


def check_drawn(case, inputs, got, want):
    """Whatever holds for every draw. tests/frontend/test_sampling.py checks the distributions."""
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]
    kept = got[-1] != 0
    possible = kept if "bernoulli" in case.name else inputs[0] * kept / (1 - inputs[1])
    np.testing.assert_allclose(got[0], possible, case.rtol, case.atol)


def exact_inverse(signal):
    spectrum = np.fft.ifft(signal.astype("f8") @ [1, 1j], axis=1)
    return np.stack([spectrum.real, spectrum.imag], -1).astype(signal.dtype)


def check(case):
    model = tvm_ext.backend.prepare(case.model, "CUDA" if DEVICE == "cuda" else "CPU")
    for inputs, want in (map(arrays, pair) for pair in case.data_sets):
        got = model.run(inputs)
        if DRAWN.fullmatch(case.name):
            check_drawn(case, inputs, got, want)
            continue
        if NOISY.fullmatch(case.name):
            want = [exact_inverse(inputs[0])]
        for ours, theirs in zip(got, want, strict=True):
            if theirs.dtype.kind == "f":
                assert ours.dtype == theirs.dtype
                wide = (ours.astype("f8"), theirs.astype("f8"))
                np.testing.assert_allclose(*wide, case.rtol, case.atol, strict=True)
            else:
                np.testing.assert_array_equal(ours, theirs, strict=True)


def fault_of(case):
    try:
        check(case)
    except tvm_ext.Error as error:
        return None if case.name in REFUSALS else f"is refused: {error}"
    except AssertionError as error:
        return f"is wrong: {error}"
    return "passes: take it out of refusals.txt" if case.name in REFUSALS else None


@pytest.mark.parametrize("share", range(SHARES))
def test_each_case_passes_or_is_a_known_refusal(cases, share):
    faults = [f"{x.name} {fault}" for x in cases[share::SHARES] if (fault := fault_of(x))]
    assert not faults, "\n".join(faults)


def test_the_refusals_are_cases_and_leave_enough(cases):
    assert REFUSALS - {case.name for case in cases} == set()
    assert len(cases) - len(REFUSALS) >= 1650
