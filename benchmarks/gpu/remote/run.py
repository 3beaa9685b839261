"""Check the packed cases on this machine's GPU, time them, and print Markdown tables."""

import argparse
import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib import metadata
from pathlib import Path

from benchmarks import options
from benchmarks.gpu.remote import tables
from benchmarks.gpu.remote.device import Device, EngineFailed, Unavailable, is_emulated
from benchmarks.gpu.remote.manifest import COPY, ENGINES, OURS, STOCK, THIS_PYTHON, Manifest, Packed
from benchmarks.result import Result

ROOT = Path(__file__).resolve().parents[3]
EMULATED = (
    "EMULATED: the kernels ran on the CPU under `tvm-ext emulate`, so no time is given. "
    "PyTorch ran on the CPU, traced but not compiled."
)


def _measure(case: Packed, names: list[str], rounds: int) -> dict[str, Result]:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Keeps engines' logs out of the tables.
    from benchmarks.gpu.remote.measure import measure  # Only the worker needs PyTorch.

    return measure(ROOT, case, names, rounds)


class Runner:
    """A faulty kernel spoils its process's CUDA context, so a failure starts a new process."""

    def __init__(self, rounds: int) -> None:
        self.notes: list[str] = []
        self._rounds = rounds
        self._worker = self._new_worker()

    def close(self) -> None:
        self._worker.shutdown()

    def results(self, case: Packed) -> dict[str, Result]:
        print(f"{case.name} ...", file=sys.stderr, flush=True)
        has_stock = case.library(ROOT, STOCK).exists() or case.stock_failure
        absent = {STOCK: not has_stock, COPY: not case.moved_bytes}
        names = [name for name in ENGINES if not absent.get(name)]
        results = (
            {STOCK: self._failed(case, STOCK, case.stock_failure)} if case.stock_failure else {}
        )
        while remaining := [name for name in names if name not in results]:
            try:
                results |= self._worker.submit(_measure, case, remaining, self._rounds).result()
                break
            except EngineFailed as failure:
                results[failure.args[0]] = self._failed(case, *failure.args)
            except BrokenProcessPool:
                results |= {x: self._failed(case, x, "the process died") for x in remaining}
            self.close()
            self._worker = self._new_worker()
        return {name: results[name] for name in names}

    def _failed(self, case: Packed, name: str, detail: str) -> Result:
        self.notes.append(f"- {name} failed on {case.name}: {detail}")
        return Result(problem="failed")

    @staticmethod
    def _new_worker() -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _describe_machine(manifest: Manifest) -> str:
    if manifest.python != THIS_PYTHON:
        raise Unavailable(
            f"this pack is for Python {manifest.python}; make one with --python {THIS_PYTHON}"
        )
    device = Device()
    if not is_emulated() and not shutil.which("nvcc"):
        raise Unavailable("nvcc is not on the PATH")
    try:
        versions = manifest.versions | {"torch": metadata.version("torch")}
    except metadata.PackageNotFoundError:
        raise Unavailable("PyTorch is not installed") from None
    hardware = f"{device.name} ({device.architecture}, {device.l2_bytes >> 20} MiB of L2 cache)."
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    return f"{EMULATED if is_emulated() else hardware}\nPython {THIS_PYTHON}, {software}."


def main() -> int:
    parser = argparse.ArgumentParser(prog="python PACK", description=__doc__)
    add = parser.add_argument
    add("--only", type=options.pattern, default="", metavar="REGEX", help="cases whose names match")
    add("--rounds", type=options.positive, default=5, metavar="N", help="default: 5")
    arguments = parser.parse_args()

    manifest = Manifest.load(ROOT)
    cases = [case for case in manifest.cases if arguments.only.search(case.name)]
    if not cases:
        parser.error("no case matches")
    # Otherwise TVM's FFI builds an extension for older PyTorch when it is imported.
    os.environ["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"
    runner = Runner(1 if is_emulated() else arguments.rounds)
    try:
        print(_describe_machine(manifest), flush=True)
        measured = [(case, runner.results(case)) for case in cases]
    except Unavailable as error:
        parser.exit(1, f"error: {error}\n")
    finally:
        runner.close()
    times = [] if is_emulated() else tables.times(measured)
    sections = [tables.errors(measured), *times, "\n".join(runner.notes)]
    print("\n" + "\n\n".join(filter(None, sections)))
    return any(results[OURS].problem for _, results in measured)


if __name__ == "__main__":
    sys.exit(int(main()))
