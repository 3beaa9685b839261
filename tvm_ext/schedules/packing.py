"""Constants laid out at compile time in the order in which a kernel reads them."""

from collections.abc import Sequence

import numpy as np

from tvm_ext.geometry.index import Axis, Index, ceildiv, flatten
from tvm_ext.kernel.values import Tensor, Value


class Packed:
    """A constant read at `node.index`, as [outer..., panel, depth..., width], padded with zeros."""

    def __init__(
        self, node: Value, outer: Sequence[Axis], across: Axis, depth: Sequence[Axis], width: int
    ) -> None:
        self.source: Tensor = node.detail
        self._outer, self._depth, self._width = outer, depth, width
        axes, strides = [*outer, across, *depth], node.index.strides or {}
        self._offset = node.index.offset
        self._counts = [axis.extent.offset for axis in axes]
        self._strides = [strides[axis].offset for axis in axes]
        shape = [axis.extent for axis in axes] + [Index.of(width)]
        shape[len(outer)] = ceildiv(across.extent, width)
        self.tensor = Tensor("packed", self.source.dtype, tuple(shape))

    def index(self, panel: Index, column: Index) -> Index:
        outer, depth = ([axis.position for axis in axes] for axes in (self._outer, self._depth))
        return flatten([*outer, panel, *depth, column], self.tensor.shape)

    def fill(self, packed: np.ndarray, constant: np.ndarray) -> None:
        """Lay out `constant`, which is the source or another of its shape."""
        flat = np.ascontiguousarray(constant).reshape(-1)[self._offset :]
        strides = [stride * flat.itemsize for stride in self._strides]
        view = np.lib.stride_tricks.as_strided(flat, self._counts, strides, writeable=False)
        columns = np.moveaxis(view, len(self._outer), -1)
        for number, panel in enumerate(np.moveaxis(packed, len(self._outer), 0)):
            part = columns[..., number * self._width : (number + 1) * self._width]
            panel[..., : part.shape[-1]] = part
            panel[..., part.shape[-1] :] = 0
