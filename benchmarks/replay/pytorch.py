"""PyTorch as the library of a replay."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from benchmarks.replay.library import Array, Library


def _dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


class Torch(Library):
    numpy = torch
    nn = functional
    special = torch.special

    def constant(self, array: np.ndarray) -> Array:
        if array.size == 1:  # Inductor inlines a fill, where it would load a tensor.
            return torch.full(array.shape, array.item(), dtype=_dtype(array.dtype))
        return torch.from_numpy(array.copy())

    def cast(self, x: Array, dtype: np.dtype) -> Array:
        return x.to(_dtype(dtype))

    def cast_like(self, x: Array, other: Array) -> Array:
        return x.to(other.dtype)

    def is_float(self, x: Array) -> bool:
        return x.is_floating_point()

    def permute(self, x: Array, axes: Sequence[int]) -> Array:
        return x.permute(*axes)

    def take_along(self, x: Array, indices: Array, axis: int) -> Array:
        return torch.gather(x, axis, indices.long())

    def pad(self, x: Array, widths: list[tuple[int, int]], mode: str, value: float) -> Array:
        while len(widths) > 1 and widths[0] == (0, 0):
            widths = widths[1:]
        flat = [width for pair in reversed(widths) for width in pair]
        if mode == "constant":
            return functional.pad(x, flat, value=value)
        # The other modes want exactly one or two leading dimensions that are not padded.
        leading = x.shape[: x.ndim - len(widths)]
        name = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
        padded = functional.pad(x.reshape(1, -1, *x.shape[len(leading) :]), flat, mode=name)
        return padded.reshape(*leading, *padded.shape[2:])

    def gelu(self, x: Array, approximate: str) -> Array:
        return functional.gelu(x, approximate=approximate)

    def moments(self, x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
        variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
        return mean, variance
