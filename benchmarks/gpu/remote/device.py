"""The first GPU, through the CUDA runtime. Every engine works on its default stream."""

import ctypes
import importlib.util
import math
import os
import shutil
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

_RUNTIME = "libcudart.so.13"
_L2_BYTES, _MAJOR, _MINOR = 38, 75, 76  # in cudaDeviceAttr
_DEVICE_TO_DEVICE = 3
_MAX_FLUSHES = 256


class Unavailable(Exception):
    """The machine lacks something that the benchmark needs."""


class EngineFailed(Exception):
    """Its arguments are the engine and what went wrong. The device may be unusable after it."""


def is_emulated() -> bool:
    return "TVM_EXT_EMULATOR" in os.environ


def _load_runtime() -> None:
    """From the loader's path, from PyTorch's packages, or from beside nvcc."""
    package, nvcc = importlib.util.find_spec("nvidia"), shutil.which("nvcc")
    folders = [Path(x, "cu13/lib") for x in getattr(package, "submodule_search_locations", [])]
    folders += [Path(nvcc).resolve().parents[1] / name for name in ("lib64", "lib") if nvcc]
    for place in [_RUNTIME, *(folder / _RUNTIME for folder in folders)]:
        with suppress(OSError):
            ctypes.CDLL(str(place), ctypes.RTLD_GLOBAL)
            return
    raise Unavailable(f"{_RUNTIME} was not found; TVM's runtime needs CUDA 13")


class Device:
    def __init__(self) -> None:
        try:
            ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
        except OSError:
            raise Unavailable("there is no NVIDIA driver (libcuda.so.1)") from None
        _load_runtime()
        self._cuda = ctypes.CDLL(None)
        self._cuda.cudaGetErrorString.restype = ctypes.c_char_p
        try:
            self._call("cudaSetDevice", 0)
        except RuntimeError as error:
            raise Unavailable(f"there is no usable GPU: {error}") from None
        name = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", name, len(name), 0)
        self.name = name.value.decode()
        self.architecture = f"sm_{self._attribute(_MAJOR)}{self._attribute(_MINOR)}"
        self.l2_bytes = self._attribute(_L2_BYTES)
        self._events = [self._handle("cudaEventCreate") for _ in range(2)]

    def copy(self, target: int, source: int, size: int) -> None:
        pointers = map(ctypes.c_void_p, (target, source))
        self._call("cudaMemcpyAsync", *pointers, ctypes.c_size_t(size), _DEVICE_TO_DEVICE, None)

    def wait(self) -> None:
        self._call("cudaStreamSynchronize", None)

    def timer(self, run: Callable[[], object], warm_ups: int) -> Callable[[], float]:
        """A function that gives the device's seconds for one call, from a cold L2 cache.

        The copies that clear the cache also keep the device busy until the host has queued the
        whole call, so that no engine is charged for its Python.
        """
        queueing = [self._host_seconds(run) for _ in range(warm_ups)] or [0.0]
        flushes = math.ceil(2 * statistics.median(queueing) / self._flush_seconds)

        def sample() -> float:
            for _ in range(min(1 + flushes, _MAX_FLUSHES)):
                self._flush()
            return self._device_seconds(run)

        return sample

    def _host_seconds(self, run: Callable[[], object]) -> float:
        self.wait()
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    def _device_seconds(self, run: Callable[[], object]) -> float:
        (start, end), milliseconds = self._events, ctypes.c_float()
        self._call("cudaEventRecord", start, None)
        run()
        self._call("cudaEventRecord", end, None)
        self._call("cudaEventSynchronize", end)
        self._call("cudaEventElapsedTime", ctypes.byref(milliseconds), start, end)
        return milliseconds.value / 1e3

    @cached_property
    def _flush(self) -> Callable[[], None]:
        size = 2 * self.l2_bytes
        source, target = (self._handle("cudaMalloc", ctypes.c_size_t(size)) for _ in range(2))
        return lambda: self.copy(target.value or 0, source.value or 0, size)

    @cached_property
    def _flush_seconds(self) -> float:
        return min(self._device_seconds(self._flush) for _ in range(3))

    def _attribute(self, number: int) -> int:
        value = ctypes.c_int()
        self._call("cudaDeviceGetAttribute", ctypes.byref(value), number, 0)
        return value.value

    def _handle(self, function: str, *arguments: Any) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        self._call(function, ctypes.byref(handle), *arguments)
        return handle

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._cuda, function)(*arguments):
            raise RuntimeError(f"{function}: {self._cuda.cudaGetErrorString(status).decode()}")
