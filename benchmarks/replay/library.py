"""What a replay needs from an array library."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

Array = Any


class Library(ABC):
    """Namespaces for the functions that PyTorch and JAX spell alike, and methods for the rest."""

    numpy: Any
    nn: Any
    special: Any

    @abstractmethod
    def constant(self, array: np.ndarray) -> Array: ...

    @abstractmethod
    def cast(self, x: Array, dtype: np.dtype) -> Array: ...

    @abstractmethod
    def cast_like(self, x: Array, other: Array) -> Array: ...

    @abstractmethod
    def is_float(self, x: Array) -> bool: ...

    @abstractmethod
    def permute(self, x: Array, axes: Sequence[int]) -> Array: ...

    @abstractmethod
    def take_along(self, x: Array, indices: Array, axis: int) -> Array: ...

    @abstractmethod
    def pad(self, x: Array, widths: list[tuple[int, int]], mode: str, value: float) -> Array: ...

    @abstractmethod
    def gelu(self, x: Array, approximate: str) -> Array: ...

    @abstractmethod
    def moments(self, x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
        """The mean and the variance, with the reduced axes kept."""
