"""One case on the device: every engine is checked, and then those that are right are timed."""

import statistics
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.case import TOLERANCE, random_inputs, relative_error
from benchmarks.gpu.remote import engines, manifest
from benchmarks.gpu.remote.device import Device, EngineFailed, is_emulated
from benchmarks.gpu.remote.manifest import COPY, TORCH, Manifest, Packed
from benchmarks.result import Result

SAMPLES = 20
WARM_UPS = 5


def measure(root: Path, case: Packed, names: Sequence[str], rounds: int) -> dict[str, Result]:
    device, tvm = _start(root)
    inputs = _inputs(case, case.folder(root))
    eager = engines.pytorch(case.folder(root), inputs, compiled=False)
    expected = eager.fetch(eager.run())
    results, timers = {name: Result() for name in names}, {}
    samples, warm_ups = (1, 0) if is_emulated() else (SAMPLES, WARM_UPS)
    try:
        for name, result in results.items():
            if name == COPY:
                engine = tvm.copy(case.moved_bytes)
            elif name == TORCH:
                engine = engines.pytorch(case.folder(root), inputs, compiled=True)
            else:
                engine = tvm.library(case.library(root, name), inputs)
            if name != COPY:  # twice, since a second call may replay a CUDA graph
                calls = (engine.fetch(engine.run()) for _ in range(2))
                result.error = max(relative_error(outputs, expected) for outputs in calls)
            if (result.error or 0) > TOLERANCE:
                result.problem = "wrong"
            else:
                timers[name] = device.timer(engine.run, warm_ups)
        order = list(timers)
        for _ in range(rounds):
            for name in order:
                times = [timers[name]() for _ in range(samples)]
                if not is_emulated():
                    results[name].round_medians.append(statistics.median(times))
            order = order[1:] + order[:1]
    except Exception as error:
        detail = " ".join(str(error).split())[:300]
        raise EngineFailed(name, f"{type(error).__name__}: {detail}") from error
    return results


@cache
def _start(root: Path) -> tuple[Device, engines.Tvm]:
    device = Device()
    return device, engines.Tvm(root, device, Manifest.load(root).ours)


def _inputs(case: Packed, folder: Path) -> list[np.ndarray]:
    saved = folder / manifest.INPUTS
    arrays = np.load(saved) if saved.exists() else random_inputs(case.inputs)
    return [arrays[name] for name in case.inputs]
