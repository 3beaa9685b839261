"""XLA (`jax.jit`) on a replay of the graph."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import onnx

from benchmarks.case import Case
from benchmarks.engines import Prepared
from benchmarks.replay.graph import replay
from benchmarks.replay.library import Array, Library

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_x64", True)
# Every call waits for its result, so handing it to another thread only adds latency.
jax.config.update("jax_cpu_enable_async_dispatch", False)


class Jax(Library):
    numpy = jnp
    nn = jax.nn
    special = jax.scipy.special

    def constant(self, array: np.ndarray) -> Array:
        return jnp.asarray(array)

    def cast(self, x: Array, dtype: np.dtype) -> Array:
        return x.astype(dtype)

    def cast_like(self, x: Array, other: Array) -> Array:
        return x.astype(other.dtype)

    def is_float(self, x: Array) -> bool:
        return jnp.issubdtype(x.dtype, jnp.floating)

    def permute(self, x: Array, axes: Sequence[int]) -> Array:
        return jnp.transpose(x, axes)

    def take_along(self, x: Array, indices: Array, axis: int) -> Array:
        return jnp.take_along_axis(x, indices, axis, mode="promise_in_bounds")

    def pad(self, x: Array, widths: list[tuple[int, int]], mode: str, value: float) -> Array:
        if mode == "constant":
            return jnp.pad(x, widths, constant_values=value)
        return jnp.pad(x, widths, mode)

    def gelu(self, x: Array, approximate: str) -> Array:
        return jax.nn.gelu(x, approximate=approximate == "tanh")

    def moments(self, x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
        return x.mean(axes, keepdims=True), x.var(axes, keepdims=True)


def prepare(case: Case, threads: int) -> Prepared:
    """`threads` reaches XLA through the process's CPU affinity."""
    model = onnx.load(case.path)
    inputs = [case.inputs[value.name] for value in model.graph.input]
    compiled = jax.jit(lambda *arrays: replay(model, Jax(), arrays))
    return Prepared(lambda: [np.asarray(output) for output in compiled(*inputs)])
