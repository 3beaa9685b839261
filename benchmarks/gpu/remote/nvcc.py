"""Compiles the CUDA C in a packed library for the GPU at hand."""

import subprocess
import tempfile
from pathlib import Path

from benchmarks.gpu.remote.manifest import OwnRuntime

_STOCK_FLAGS = ["--use_fast_math", "--expt-relaxed-constexpr"]


def compile_cubin(source: str, architecture: str, ours: OwnRuntime) -> bytes:
    """Each with its own maths: ours is precise, and stock TVM's is fast."""
    flags = ours.nvcc_flags if ours.source_marker in source else _STOCK_FLAGS
    with tempfile.TemporaryDirectory(prefix="tvm-ext-nvcc-") as folder:
        Path(folder, "kernels.cu").write_text(source, encoding="utf-8")
        command = ["nvcc", f"-arch={architecture}", "-std=c++17", "-w", "--cubin", *flags]
        finished = subprocess.run(
            [*command, "kernels.cu"], cwd=folder, capture_output=True, text=True, check=False
        )
        if finished.returncode:
            raise RuntimeError(f"nvcc failed: {finished.stderr}")
        return Path(folder, "kernels.cubin").read_bytes()
