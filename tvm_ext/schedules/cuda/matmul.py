"""The rule for sums of products: matmul, batched matmul, einsum and convolution.

The loops that only one operand varies along become the rows and the columns, whatever their
number. A block takes a tile of those, and steps through the depth:

    a[k, m], b[k, n] = a slice of each operand        in shared memory
    total[m, n] += a[k, m] * b[k, n]                  in registers, or by tensor cores
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import ir

from tvm_ext.geometry.index import Axis, Index, ceildiv, volume
from tvm_ext.kernel.nests import Nest, Rewriter, Store
from tvm_ext.kernel.values import Value, apply, cast, const, item_size, load, loads
from tvm_ext.schedules.cuda import tensor_cores
from tvm_ext.schedules.cuda.builder import Builder
from tvm_ext.schedules.cuda.launch import FULL_DEVICE, THREADS, Member, Position
from tvm_ext.schedules.cuda.spread import Share, Spread, both, divides, fastest_last
from tvm_ext.schedules.cuda.thread import ACCESS_BYTES, Accumulators, Thread, element
from tvm_ext.schedules.plan import Context, Plan
from tvm_ext.schedules.rule import Declined, tileable_dot

_SIDE = 16
"""Threads along each side of a tile."""
_DEPTH = 16
_NARROWEST = 4
_LONG_SUM = 16384


@dataclass(frozen=True)
class _Operand:
    value: Value
    own: list[Axis]
    """The loops that the other operand does not vary along, outermost first."""


def schedule(nest: Nest, context: Context[Member]) -> Plan[Member]:
    dot = tileable_dot(nest)
    order = fastest_last(nest[0].axes, [nest[0].loaded])
    x, y = dot.args[0].args
    left, right = (
        _Operand(one, [axis for axis in order if axis in one.axes - other.axes])
        for one, other in ((x, y), (y, x))
    )
    if min(volume(operand.own).estimate() for operand in (left, right)) < _NARROWEST:
        raise Declined("an operand is reused too little, as in a product with a vector")
    if order[-1] in left.own:
        left, right = right, left
    batch = [axis for axis in order if axis not in left.own + right.own]
    return Plan([[_Matmul(nest, dot, batch, left, right).member()]])


class _Matmul:
    def __init__(
        self, nest: Nest, dot: Value, batch: list[Axis], left: _Operand, right: _Operand
    ) -> None:
        self._nest, self._dot, self._batch, self._operands = nest, dot, batch, (left, right)
        self._depth = fastest_last(dot.detail.axes, loads([left.value, right.value]))
        self._halves = all(_is_half(x.value) for x in self._operands)
        many = self._tiles(4 * _SIDE).items.estimate() >= FULL_DEVICE
        self._each = 4 if many or self._halves else 2
        """A thread's results along each side."""
        self._size = self._each * _SIDE
        self._dtype = "float16" if self._halves else dot.dtype
        self._step = tensor_cores.DEPTH if self._halves else _DEPTH
        # The padding spreads a column over the banks, and keeps rows aligned.
        self._pitch = self._size + ACCESS_BYTES // item_size(self._dtype)

    def _tiles(self, size: int) -> Spread:
        sides = (Axis(ceildiv(volume(x.own), size)) for x in self._operands)
        return Spread([*self._batch, *sides])

    def member(self) -> Member:
        shared = {self._dtype: 2 * self._step * self._pitch}
        if self._halves:
            shared["float32"] = self._size * self._pitch
        rule = "tensor-core matmul" if self._halves else "matmul"
        return Member(rule, self._tiles(self._size).items, self._emit, shared=shared)

    def _emit(self, builder: Builder, at: Position) -> None:
        tiles = self._tiles(self._size)
        [self._tile] = tiles.share(builder, at.block, exists=True).points
        self._corner = [builder.index(self._tile[axis]) * self._size for axis in tiles.axes[-2:]]
        own = [
            builder.bind(Axis(_SIDE), position) * self._each
            for position in (at.thread // _SIDE, at.thread % _SIDE)
        ]
        steps = range(self._each)
        if self._halves:
            tensor_cores.multiply(builder, at, self._pitch, self._slices(builder, at))
            first = own[0] * self._pitch + own[1]
            totals = [
                [load(at.shared["float32"], first + row * self._pitch + n) for n in steps]
                for row in steps
            ]
            thread = Thread(builder)
        else:
            thread, totals = self._multiply(builder, at, own)

        rows, columns = (self._shares(builder, side, own[side]) for side in (0, 1))
        for share, row in zip(rows, totals, strict=True):
            remaining = iter(row)
            for run in columns:
                stores = []
                for point in run.points:
                    finish = Rewriter(known={self._dot: next(remaining)})
                    place = Rewriter(self._tile | share.points[0] | point)
                    stores += [element(store, place) for store in finish.nest(self._nest)]
                thread.store(stores, both(share.guard, run.guard))
        if self._halves:
            builder.barrier()

    def _shares(self, builder: Builder, side: int, first: Index) -> list[Share]:
        """A thread's rows or columns. The columns are one share if they can be one access."""
        axes, start = self._operands[side].own, self._corner[side] + builder.index(first)
        exists = divides(self._size, volume(axes))
        if side == 1 and divides(self._each, axes[-1].extent):
            return [
                Spread(axes, {axes[-1]: self._each}).share(builder, start // self._each, exists)
            ]
        return [Spread(axes).share(builder, start + step, exists) for step in range(self._each)]

    def _multiply(
        self, builder: Builder, at: Position, own: Sequence[Index]
    ) -> tuple[Thread, list[list[Value]]]:
        steps, dtype, count = range(self._each), self._dtype, self._each**2
        # A long sum is carried into float64 after each slice.
        carries = dtype == "float32" and volume(self._depth).estimate() > _LONG_SUM
        totals = Accumulators(builder, [const(0, "float64" if carries else dtype)] * count)
        k = Axis(self._step, "k")
        a, b = (
            [load(at.shared[dtype], self._slot(side, k.index, own[side] + n)) for n in steps]
            for side in (0, 1)
        )
        with self._slices(builder, at):
            sums = Accumulators(builder, [const(0, dtype)] * count) if carries else totals
            with builder.loop(k):
                inner = Thread(builder)
                pairs = zip(itertools.product(a, b), sums.read(inner), strict=True)
                sums.write(inner, [apply("fma", *pair, total) for pair, total in pairs])
            if carries:
                inner = Thread(builder)
                parts = zip(totals.read(inner), sums.read(inner), strict=True)
                totals.write(inner, [apply("add", x, cast(y, x.dtype)) for x, y in parts])
        thread = Thread(builder)
        results = [cast(total, dtype) for total in totals.read(thread)]
        return thread, [results[row * self._each :][: self._each] for row in steps]

    def _slot(self, side: int, k: Index, position: Index) -> Index:
        return (k + side * self._step) * self._pitch + position

    @contextmanager
    def _slices(self, builder: Builder, at: Position) -> Iterator[None]:
        """A loop in whose body shared memory holds the next slice of both operands."""
        depth = builder.index(ceildiv(volume(self._depth), self._step))
        with builder.count(depth, "slice") as number:
            thread = Thread(builder)
            fills = (self._fill(thread, at, side, number * self._step) for side in (0, 1))
            thread.store([store for fill in fills for store in fill])
            builder.barrier()
            yield
            builder.barrier()

    def _fill(self, thread: Thread, at: Position, side: int, start: ir.Expr) -> list[Store]:
        """Threads go along whichever of the two directions is contiguous in the operand."""
        builder, operand = thread.builder, self._operands[side]
        fastest = fastest_last([*operand.own, *self._depth], loads([operand.value]))[-1]
        along_depth = fastest in self._depth
        loops = self._depth if along_depth else operand.own
        count = min(ACCESS_BYTES // item_size(self._dtype), self._step * self._size // THREADS)
        count = count if divides(count, loops[-1].extent) else 1
        counts = (count, 1) if along_depth else (1, count)
        k, position = Axis(self._step), Axis(self._size)
        order = [position, k] if along_depth else [k, position]
        local = Spread(order, {order[-1]: count})
        deep, wide = (
            Spread(axes, {axes[-1]: n})
            for axes, n in zip((self._depth, operand.own), counts, strict=True)
        )
        stores = []
        for first in range(0, local.items.offset, THREADS):
            slots = local.share(builder, at.thread + first, exists=True).points
            item = (start + builder.index(slots[0][k])) // counts[0]
            depths = deep.share(builder, item, divides(self._step, volume(self._depth)))
            item = (self._corner[side] + builder.index(slots[0][position])) // counts[1]
            sides = wide.share(builder, item, divides(self._size, volume(operand.own)))
            points = (self._tile | x | y for x in depths.points for y in sides.points)
            for slot, point in zip(slots, points, strict=True):
                value = Rewriter(point)(operand.value)
                if depths.guard is not None:
                    value = apply("select", thread.name(depths.guard), value, 0)
                at_slot = self._slot(side, slot[k], slot[position])
                stores.append(Store(at.shared[self._dtype], at_slot, cast(value, self._dtype), ()))
        return stores


def _is_half(operand: Value) -> bool:
    is_widened = operand.op == "cast" and operand.dtype == "float32"
    return is_widened and operand.args[0].dtype == "float16"
