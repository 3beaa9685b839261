"""What `run` and `bench` share: from the command's arguments to a model's first result."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tvm_ext
from tvm_ext.cli.array_files import read_inputs
from tvm_ext.cli.display import counted, format_time, progress, say
from tvm_ext.cli.random_inputs import parse_shapes, random_inputs
from tvm_ext.cli.startup import import_tvm_without_torch
from tvm_ext.errors import Error
from tvm_ext.signature import TensorSpec

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class FirstRun:
    run: Callable[[Arrays], Arrays]
    input_specs: Sequence[TensorSpec]
    inputs: Arrays
    outputs: Arrays


def compile_and_run(
    path: Path,
    input_arguments: Sequence[str],
    shape_arguments: Sequence[str],
    target: str,
    threads: int | None,
) -> FirstRun:
    if input_arguments and shape_arguments:
        raise Error("--shape is for random inputs: input files bring their own shapes")
    shapes = parse_shapes(shape_arguments)
    inputs = read_inputs(input_arguments)
    with progress(f"Compiling {path.name}"):
        import_tvm_without_torch()
        start = time.perf_counter()
        # Left unpinned, the model still names its dimensions, so one --shape can size several
        # inputs.
        model = tvm_ext.compile(path, target=target, threads=threads)
        if not input_arguments:
            inputs = random_inputs(model.inputs, shapes)
        outputs = model.run(inputs)
        seconds = time.perf_counter() - start
    kernels = counted(len(model.kernels), "kernel")
    given = "the given" if input_arguments else "random"
    say(f"Compiled {path.name} to {kernels} and ran it on {given} inputs in {format_time(seconds)}")
    return FirstRun(model.run, model.inputs, inputs, outputs)
