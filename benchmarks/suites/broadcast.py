"""Single broadcast operators, with static and with symbolic shapes, against the floor."""

from itertools import product

import numpy as np
import onnx

from benchmarks import report
from benchmarks.case import case_of, parse_graph
from benchmarks.engines import FLOOR
from benchmarks.harness import Harness

OPERATORS = ("Add", "Max")
PATTERNS = {
    "row": ([2048, 2048], [1, 2048]),
    "column": ([2048, 2048], [2048, 1]),
    "channel": ([16, 64, 64, 64], [1, 64, 1, 1]),
    "outer": ([2048, 1], [1, 2048]),
}


def run(harness: Harness) -> list[str]:
    if not harness.chosen("tvm-ext"):
        return ["This suite times only tvm-ext."]
    rows = []
    for operator, pattern in product(OPERATORS, PATTERNS):
        name = f"{operator.lower()}_{pattern}"
        if not harness.wants(name):
            continue
        case = case_of(name, _graph(operator, *PATTERNS[pattern]), harness.scratch)
        results = harness.measure(case, ["static", "symbolic", FLOOR])
        static, symbolic, floor = (result.seconds for result in results.values())
        rows.append(
            {
                "case": name,
                **{engine: report.milliseconds(result) for engine, result in results.items()},
                "static over copy": report.factor(report.ratio(static, floor)),
                "symbolic over static": report.factor(report.ratio(symbolic, static)),
            }
        )
    caption = "Milliseconds a call of the Relax function, for 4,194,304 float32 results."
    return [report.table(caption, rows) or "No case matches."]


def _graph(operator: str, x: list[int], y: list[int]) -> onnx.ModelProto:
    z = list(np.broadcast_shapes(x, y))
    return parse_graph(f"g (float{x} x, float{y} y) => (float{z} z) {{ z = {operator}(x, y) }}")
