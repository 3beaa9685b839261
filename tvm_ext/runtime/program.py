"""A model compiled for one set of shapes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tvm_ext.runtime.threads import call_with_threads
from tvm_ext.signature import Kernel, TensorSpec

RELEASE = "release"
"""A function that returns nothing. A VM holds on to its latest results, so without a call of this,
runs would alternate between two sets of buffers and need twice the cache."""


@dataclass
class Program:
    executable: relax.VMExecutable
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    kernels: tuple[Kernel, ...]

    def __post_init__(self) -> None:
        self._idle: list[tuple[Callable[..., Any], Callable[[], Any]]] = []
        # NumPy's DLPack has no bfloat16, so such tensors are copied.
        self._copies = any(spec.dtype == "bfloat16" for spec in self.inputs + self.outputs)

    def load(self) -> None:
        """Generate the machine code, and make a VM. A VM serves one call at a time."""
        vm = relax.VirtualMachine(self.executable, tvm.cpu())
        self._idle.append((vm["main"], vm[RELEASE]))

    def run(self, arrays: Sequence[np.ndarray], threads: int) -> list[np.ndarray]:
        """The results lie in the VM's pool, to which they return when the caller drops them."""
        try:
            main, release = self._idle.pop()
        except IndexError:
            self.load()
            return self.run(arrays, threads)
        arguments = map(tvm.runtime.tensor, arrays) if self._copies else arrays
        results = call_with_threads(threads, main, *arguments)
        release()
        self._idle.append((main, release))  # one that failed is dropped, with its state
        return [x.numpy() for x in results] if self._copies else list(map(np.from_dlpack, results))

    def source(self) -> str:
        return "".join(module.inspect_source("ll") for module in self.executable.mod.imports)
