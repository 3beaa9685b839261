"""The benchmarks' memory-bound graphs, at full size, against onnxruntime."""

import importlib.util
from pathlib import Path

import onnx
import pytest

import tvm_ext
from support import DEVICE, reference

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
GRAPHS = [
    x for kind in ("workloads", "unseen") for x in sorted(BENCHMARKS.glob(f"{kind}/*.onnxtxt"))
]

# By path: the checkout on sys.path would hide an installed package from the tests.
_spec = importlib.util.spec_from_file_location("benchmark_case", BENCHMARKS / "case.py")
cases = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(cases)


@pytest.mark.parametrize("path", GRAPHS, ids=lambda path: path.stem)
def test_right_in_at_most_two_launches(path, tmp_path):
    case = cases.case_of(path.stem, onnx.parser.parse_model(path.read_text("utf-8")), tmp_path)
    model = tvm_ext.compile(path, DEVICE)
    outputs = list(model.run(case.inputs).values())
    assert cases.relative_error(outputs, reference(case.path, case.inputs)) < 1e-4
    assert len(model.kernels) <= 2, [kernel.name for kernel in model.kernels]
