"""What a model takes and gives."""

from dataclasses import dataclass

Dimension = int | str | None
"""A size, the name of a dynamic dimension, or None for an unnamed dynamic one."""


@dataclass(frozen=True)
class TensorSpec:
    """One input or output. `shape` is None when the model does not state the rank."""

    name: str
    dtype: str
    shape: tuple[Dimension, ...] | None
