"""Collects the TIR statements of a CUDA kernel."""

from contextlib import AbstractContextManager

from tvm import ir, tirx

from tvm_ext.kernel.storage import stored_dtype
from tvm_ext.kernel.symbols import integer
from tvm_ext.kernel.values import Tensor
from tvm_ext.schedules import builder

_FRAGMENT_ALIGNMENT = 32


class Builder(builder.Builder):
    def registers(self, dtype: str, count: int) -> ir.Var:
        """A local array that is accessed only at constant positions."""
        buffer = tirx.decl_buffer(
            [count], dtype, "r", scope="local", data_alignment=16, layout=None
        )
        self.emit(tirx.AllocBuffer(buffer))
        return buffer

    def allocate_shared(self, tensor: Tensor) -> None:
        self.buffers[tensor] = tirx.decl_buffer(
            [self.index(tensor.size)],
            stored_dtype(tensor.dtype),
            tensor.name,
            scope="shared",
            data_alignment=_FRAGMENT_ALIGNMENT,
            layout=None,
        )
        self.emit(tirx.AllocBuffer(self.buffers[tensor]))

    def threads(self, extent: int, axis: str) -> AbstractContextManager[ir.Var]:
        """A loop that is bound to a launch axis, such as "threadIdx.x"."""
        name = axis.partition("Idx")[0]
        binding = tirx.IterVar(None, ir.Var(name, "int64"), tirx.IterVar.ThreadIndex, axis)
        return self.count(integer(extent), name, tirx.ForKind.THREAD_BINDING, binding)

    def barrier(self) -> None:
        self.emit(tirx.Evaluate(tirx.call_intrin("int32", "tirx.tvm_storage_sync", "shared")))
