"""Memory-bound graphs, against the fastest peer and against the floor."""

from collections.abc import Mapping
from pathlib import Path

import onnx

from benchmarks import report
from benchmarks.case import case_of
from benchmarks.engines import FLOOR, PEERS
from benchmarks.harness import Harness
from benchmarks.result import Result

WORKLOADS = Path(__file__).parents[1] / "workloads"
UNSEEN = Path(__file__).parents[1] / "unseen"


def run_workloads(harness: Harness) -> list[str]:
    return _run(harness, WORKLOADS)


def run_unseen(harness: Harness) -> list[str]:
    return _run(harness, UNSEEN)


def read_graph(path: Path) -> onnx.ModelProto:
    return onnx.parser.parse_model(path.read_text(encoding="utf-8"))


def _run(harness: Harness, directory: Path) -> list[str]:
    paths = [path for path in sorted(directory.glob("*.onnxtxt")) if harness.wants(path.stem)]
    if not paths:
        return ["No graph matches."]
    engines = harness.chosen("tvm-ext", *PEERS)
    times, compile_times, speed_ups, distances = [], [], [], []
    for path in paths:
        case = case_of(path.stem, read_graph(path), harness.scratch)
        results = harness.measure(case, [*engines, FLOOR])
        ours = results.get("tvm-ext", Result())
        speed_ups.append(report.ratio(_fastest_peer(results), ours.seconds))
        distances.append(report.ratio(ours.seconds, results[FLOOR].seconds))
        times.append(
            {
                "graph": case.name,
                **{name: report.milliseconds(result) for name, result in results.items()},
                "speed-up": report.factor(speed_ups[-1]),
                "over copy": report.factor(distances[-1]),
                "launches": report.launches(ours),
            }
        )
        compile_times.append(
            {"graph": case.name} | {name: report.compile_seconds(results[name]) for name in engines}
        )
    times.append(
        {
            "graph": "geometric mean",
            "speed-up": report.factor(report.geometric_mean(speed_ups)),
            "over copy": report.factor(report.geometric_mean(distances)),
        }
    )
    return [
        report.table("Milliseconds a call. The speed-up is over the fastest peer.", times),
        report.table("Seconds from the file to the first result.", compile_times),
    ]


def _fastest_peer(results: Mapping[str, Result]) -> float | None:
    return min(
        filter(None, (results[name].seconds for name in PEERS if name in results)), default=None
    )
