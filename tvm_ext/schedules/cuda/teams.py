"""Teams: the threads of a block that share one reduction."""

from collections.abc import Iterable
from dataclasses import dataclass

from tvm import ir, tirx

from tvm_ext.kernel.storage import stored_dtype
from tvm_ext.kernel.values import apply
from tvm_ext.schedules.cuda.builder import Builder
from tvm_ext.schedules.cuda.launch import THREADS, WARP, Position
from tvm_ext.schedules.cuda.thread import Thread

_ALL_LANES = 0xFFFFFFFF


@dataclass(frozen=True)
class Team:
    """`size` threads that lie `stride` apart. Both are powers of two."""

    size: int
    stride: int

    @property
    def per_block(self) -> int:
        return THREADS // self.size

    @property
    def _span(self) -> int:
        return self.size * self.stride

    def number(self, thread: ir.Expr) -> ir.Expr:
        """Which of the block's teams a thread is in."""
        return thread // self._span * self.stride + thread % self.stride

    def rank(self, thread: ir.Expr) -> ir.Expr:
        return thread // self.stride % self.size

    def shared(self, dtypes: Iterable[str]) -> dict[str, int]:
        return {stored_dtype(dtype): THREADS for dtype in sorted(dtypes) if self._span > WARP}

    def combine(self, builder: Builder, at: Position, combiner: str, own: ir.Expr) -> ir.Expr:
        """Give each thread the team's result: by shuffles, then through shared memory."""
        dtype, thread = str(own.ty), Thread(builder)
        raw = stored_dtype(dtype)

        def merged(first: ir.Expr, second: ir.Expr) -> ir.Expr:
            operands = (thread.name(builder.hold(x.astype(dtype))) for x in (first, second))
            return thread.evaluate([apply(combiner, *operands)])[0]

        distance = self.stride
        while distance < min(self._span, WARP):
            arguments = (tirx.const(_ALL_LANES, "uint32"), own.astype(raw), distance)
            own = merged(own, tirx.call_extern(raw, "__shfl_xor_sync", *arguments))
            distance *= 2
        if self._span > WARP:
            buffer = builder.buffers[at.shared[raw]]
            builder.emit(tirx.BufferStore(buffer, own.astype(raw), [at.thread]))
            builder.barrier()
            first = at.thread // self._span * self._span + at.thread % WARP
            own, *others = (
                tirx.BufferLoad(buffer, [first + x]) for x in range(0, self._span, WARP)
            )
            for other in others:
                own = merged(own, other)
            builder.barrier()
        return own
