"""OpenVINO's CPU plugin, tuned for latency, with static shapes and no copies in or out."""

import sys

from benchmarks.case import Case
from benchmarks.engines import Prepared

# OpenVINO reports usage through this package, and does without if it cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402


def prepare(case: Case, threads: int) -> Prepared:
    core = openvino.Core()
    model = core.read_model(case.path)
    model.reshape({name: list(array.shape) for name, array in case.inputs.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        # It would otherwise compute in bfloat16 where the CPU can.
        "INFERENCE_PRECISION_HINT": "f32",
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return Prepared(
        lambda: request.infer(case.inputs, share_inputs=True, share_outputs=True).to_tuple()
    )
