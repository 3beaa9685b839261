"""What the rules need to know of a CPU."""

from dataclasses import dataclass

import tvm
from tvm.target import codegen

from tvm_ext.kernel.values import item_size

CACHE_LINE = 64


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    registers: int

    @staticmethod
    def of(target: tvm.target.Target) -> "Machine":
        # TVM's llvm_get_vector_width answers 512 for x86 CPUs that have no AVX-512.
        features = set(map(str, codegen.llvm_get_cpu_features(target)))
        if "avx512f" in features:
            return Machine(vector_bytes=64, registers=32)
        if "avx" in features:
            return Machine(vector_bytes=32, registers=16)
        return Machine(vector_bytes=16, registers=32 if "neon" in features else 16)

    def lanes(self, dtype: str) -> int:
        return self.vector_bytes // item_size(dtype)
