"""Where NVIDIA's compiler and libraries are."""

import importlib.util
import os
import shutil
from pathlib import Path

DRIVER_LIBRARY = "libcuda.so.1"
RUNTIME_LIBRARY = "libcudart.so.13"
EMULATOR_VARIABLE = "TVM_EXT_EMULATOR"
INSTALL_HINT = "install the CUDA 13 toolkit, or `pip install 'tvm-ext[cuda]'`"


def is_emulated() -> bool:
    """Whether this process runs under `tvm-ext emulate`."""
    return EMULATOR_VARIABLE in os.environ


def find_nvcc() -> Path | None:
    found = shutil.which("nvcc")
    return Path(found) if found else toolkit_file("bin/nvcc") or packaged_file("bin/nvcc")


def toolkit_file(name: str) -> Path | None:
    """A file of the toolkit that CUDA_HOME names."""
    home = os.environ.get("CUDA_HOME")
    return Path(home, name) if home and Path(home, name).is_file() else None


def packaged_file(name: str) -> Path | None:
    """A file of NVIDIA's packages on PyPI, which together have the layout of a toolkit."""
    package = importlib.util.find_spec("nvidia")
    folders = (package.submodule_search_locations if package else None) or []
    return next(filter(Path.is_file, (Path(folder, "cu13", name) for folder in folders)), None)
