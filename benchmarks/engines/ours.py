"""tvm-ext, through its public interface."""

import functools

from benchmarks.case import Case
from benchmarks.engines import Prepared
from tvm_ext import compile as compile_model

_compile_once = functools.cache(compile_model)


def prepare(case: Case, threads: int) -> Prepared:
    shapes = {name: array.shape for name, array in case.inputs.items()}
    model = compile_model(case.path, shapes=shapes, threads=threads)
    return Prepared(lambda: list(model.run(case.inputs).values()), len(model.kernels))


def prepare_dynamic(case: Case, threads: int) -> Prepared:
    model = _compile_once(case.path, threads=threads)
    return Prepared(lambda: list(model.run(case.inputs).values()), len(model.kernels))
