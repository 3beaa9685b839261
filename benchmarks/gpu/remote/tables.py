"""Markdown for the GPU's results."""

from collections.abc import Mapping, Sequence

from benchmarks import report
from benchmarks.gpu.remote.manifest import COPY, OURS, STOCK, TORCH, Packed
from benchmarks.result import Result

Measured = tuple[Packed, Mapping[str, Result]]

_RATIOS = {"over torch.compile": TORCH, "over stock-tvm": STOCK, "of copy's bandwidth": COPY}


def errors(measured: Sequence[Measured]) -> str:
    rows = [
        {"case": case.name}
        | {name: x.problem or report.error(x) for name, x in results.items() if name != COPY}
        | {"launches": str(case.launches)}
        for case, results in measured
    ]
    return report.table("Relative error against eager PyTorch, and tvm-ext's launches.", rows)


def times(measured: Sequence[Measured]) -> list[str]:
    groups = dict.fromkeys(case.group for case, _ in measured)
    return [_times(group, [x for x in measured if x[0].group == group]) for group in groups]


def _times(group: str, measured: Sequence[Measured]) -> str:
    ratios = {
        heading: [
            report.ratio(results.get(peer, Result()).seconds, results[OURS].seconds)
            for _, results in measured
        ]
        for heading, peer in _RATIOS.items()
    }
    rows = [
        {"case": case.name}
        | {name: report.milliseconds(result) for name, result in results.items()}
        | {heading: report.factor(column[n]) for heading, column in ratios.items()}
        for n, (case, results) in enumerate(measured)
    ]
    means = {heading: report.factor(report.geometric_mean(x)) for heading, x in ratios.items()}
    caption = f"## {group}\n\nMilliseconds on the device, and the speed of tvm-ext beside the rest."
    return report.table(caption, [*rows, {"case": "geometric mean", **means}])
