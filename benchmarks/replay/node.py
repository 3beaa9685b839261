"""One ONNX node during a replay."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx

from benchmarks.replay.library import Array, Library


class Node:
    """`node[i]` is operand i as the library's array. Known operands are kept as NumPy arrays."""

    def __init__(
        self, proto: onnx.NodeProto, values: Mapping[str, Array], library: Library
    ) -> None:
        self.library = library
        self.numpy = library.numpy
        self.output_count = len(proto.output)
        self._operands = [values[name] if name else None for name in proto.input]
        self._attributes = {
            each.name: onnx.helper.get_attribute_value(each) for each in proto.attribute
        }

    def __getitem__(self, position: int) -> Array:
        operand = self._operand(position)
        return self.library.constant(operand) if isinstance(operand, np.ndarray) else operand

    @property
    def operands(self) -> list[Array]:
        return [self[position] for position in range(len(self._operands))]

    def attribute(self, name: str, default: Any = None) -> Any:
        value = self._attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def known(self, position: int) -> np.ndarray | None:
        operand = self._operand(position)
        return operand if isinstance(operand, np.ndarray) else None

    def setting(self, position: int, name: str, default: Any = None) -> Any:
        """A constant operand as Python numbers, or the attribute that older opsets have for it."""
        operand = self._operand(position)
        if operand is None:
            return self.attribute(name, default)
        if not isinstance(operand, np.ndarray):
            raise NotImplementedError(f"the replay needs '{name}' to be constant")
        return operand.tolist()

    def _operand(self, position: int) -> Array:
        return self._operands[position] if position < len(self._operands) else None


Operator = Callable[[Node], Array | list[Array]]
