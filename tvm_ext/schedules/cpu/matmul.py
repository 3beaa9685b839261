"""The rule for sums of products: matmul, batched matmul, einsum and convolution.

One operand is read in panels a few vectors wide, packed at compile time if it is a constant and
by the task otherwise. The other is read one element at a time, in any layout. For each panel:

    for each tile of rows:      total[row, :] += a[row, k] * panel[k, :]     in registers
    for each row:               y[row, :] = epilogue(total[row, :])
"""

import math
from contextlib import ExitStack
from dataclasses import dataclass

from tvm import tirx

from tvm_ext.geometry.index import ZERO, Axis, Index, ceildiv, row_major, volume
from tvm_ext.kernel import costs
from tvm_ext.kernel.nests import Nest, Rewriter, Store, outermost_first
from tvm_ext.kernel.symbols import capacity, integer
from tvm_ext.kernel.values import Tensor, Value, apply, const, item_size, load, loads
from tvm_ext.schedules.builder import Builder
from tvm_ext.schedules.cpu.caches import prefetch
from tvm_ext.schedules.cpu.context import Context
from tvm_ext.schedules.cpu.machine import CACHE_LINE, Machine
from tvm_ext.schedules.cpu.sweeps import emit_sweep
from tvm_ext.schedules.cpu.tasks import Block, Member, fitted_block, within, work_of
from tvm_ext.schedules.cpu.vectors import emit_stores
from tvm_ext.schedules.packing import Packed
from tvm_ext.schedules.plan import Plan
from tvm_ext.schedules.rule import Declined, tileable_dot
from tvm_ext.schedules.statistics import scratch_store

_MAX_ROWS = 8
_LOWEST_TAIL = 2
"""Rows in the last tile of an unknown number. A tile of one row would wait just as long."""
_HIGHEST_TAIL = 4
_STEPS_AHEAD = 16
_RUN = 512
"""Products that are summed in a register. The error of a longer sum would grow with its length."""
_ROWS_PER_TASK = 192
_FMA_LATENCY = 4
_PER_CYCLE = 2
"""Multiply-adds, and loads, that a core starts in a cycle."""


@dataclass(frozen=True)
class _Roles:
    panel: Value
    """The operand that varies along `column`."""
    scalar: Value
    column: Axis
    row: Axis
    rows: int
    vectors: int
    cycles: float


def schedule(nest: Nest, context: Context) -> Plan[Member]:
    dot = tileable_dot(nest)
    left, right = dot.args[0].args
    options = [_roles(nest, dot, *pair, context.machine) for pair in ((right, left), (left, right))]
    roles = min(filter(None, options), key=lambda roles: roles.cycles, default=None)
    if roles is None:
        raise Declined("neither operand is reused enough to pay for packing it")
    return Plan([[_Matmul(nest, dot, roles, context).member()]])


def _constant_load(operand: Value) -> Value | None:
    found = loads([operand])
    is_static = all(axis.extent.constant for axis in operand.axes)
    return (
        found[0] if len(found) == 1 and found[0].detail.constant is not None and is_static else None
    )


def _roles(nest: Nest, dot: Value, panel: Value, scalar: Value, machine: Machine) -> _Roles | None:
    """The best register tile with `panel` as the packed operand, and its cycles per product."""
    columns = [axis for axis in nest[0].axes if axis not in scalar.axes and axis in panel.axes]
    rows = [axis for axis in nest[0].axes if axis not in panel.axes and axis in scalar.axes]
    reuse, lanes = volume(rows).estimate(), machine.lanes(dot.dtype)
    if not columns or (reuse < 2 and not _constant_load(panel)):
        return None
    column = max(reversed(columns), key=lambda axis: min(axis.extent.estimate(), 4 * lanes))
    row = max(reversed(rows), key=lambda x: min(x.extent.estimate(), _MAX_ROWS), default=Axis(1))
    height, width = row.extent.estimate(), column.extent.estimate()

    def step(tile_rows: int, vectors: int) -> float:
        busiest = max(tile_rows * vectors, 1.3 * (tile_rows + vectors))
        return max(busiest / _PER_CYCLE, _FMA_LATENCY) + 0.25 if tile_rows else 0

    def cycles(tile: tuple[int, int]) -> float:
        tile_rows, vectors = tile
        per_panel = height // tile_rows * step(*tile) + step(height % tile_rows, vectors)
        return per_panel * math.ceil(width / (vectors * lanes)) / (height * width)

    tiles = [
        (tile_rows, vectors)
        for vectors in range(1, 9)
        for tile_rows in range(1, min(height, _MAX_ROWS) + 1)
        if (tile_rows + 1) * vectors + 1 <= machine.registers
    ]
    best = min(tiles, key=cycles)
    packing = 0 if _constant_load(panel) else 2 / lanes / reuse
    transposing = (
        0 if column is nest[0].axes[-1] else 2 / lanes / volume(dot.detail.axes).estimate()
    )
    return _Roles(panel, scalar, column, row, *best, cycles(best) + packing + transposing)


class _Matmul:
    def __init__(self, nest: Nest, dot: Value, roles: _Roles, context: Context) -> None:
        self._machine, self._roles, self._dtype = context.machine, roles, dot.dtype
        self._width = roles.vectors * self._machine.lanes(dot.dtype)
        self._depth = outermost_first(dot.detail.axes, (Store.dense("", roles.scalar, ()),))
        self._work = work_of(nest) + costs.WRITE * volume(dot.axes).estimate()

        self._columns, self._rows = Block(roles.column, self._width), self._row_block()
        others = [axis for axis in nest[0].axes if axis not in (roles.column, roles.row)]
        batch = [axis for axis in others if axis in roles.panel.axes]
        # Tasks that follow one another share a panel, while it is in cache.
        repeats = [Block(axis, 1) for axis in others if axis not in batch]
        self._blocks = [*(Block(axis, 1) for axis in batch), self._columns, *repeats, self._rows]
        self._narrow = within(self._blocks)

        self._column = Axis(self._width, "column")
        self._packed, self._fill = None, None
        if constant := _constant_load(roles.panel):
            self._packed = Packed(constant, batch, roles.column, self._depth, self._width)
            context.packed.append(self._packed)
            at = self._packed.index(self._columns.outer.position, self._column.position)
            packed = load(self._packed.tensor, at, constant.dtype)
            self._panel = self._narrow(Rewriter(known={constant: packed})(roles.panel))
        else:
            axes = [*self._depth, self._columns.inner]
            self._fill = scratch_store("panel", self._narrow(roles.panel), axes)
            self._panel = Rewriter({self._columns.inner: self._column.position})(self._fill.loaded)

        height = ceildiv(capacity(self._rows.inner.extent), roles.rows) * roles.rows
        self._totals = Tensor("totals", dot.dtype, (height, Index.of(self._width)))
        at = self._rows.inner.position * self._width + self._columns.inner.position
        self._epilogue = self._narrow.nest(Rewriter(known={dot: load(self._totals, at)}).nest(nest))

    def _row_block(self) -> Block:
        row, tile = self._roles.row, self._roles.rows
        if (height := row.extent.constant) is None:
            return Block(row, _ROWS_PER_TASK // tile * tile)
        blocks = math.ceil(height / _ROWS_PER_TASK)
        return Block(row, height if blocks == 1 else math.ceil(height / blocks / tile) * tile)

    def member(self) -> Member:
        scratch = [self._totals, *([self._fill.tensor] if self._fill else [])]
        return Member("matmul", self._blocks, self._work, scratch, self._emit)

    def _emit(self, builder: Builder) -> None:
        if self._fill:
            self._emit_panel(builder, self._fill)
        height, rows = self._rows.inner.extent, self._roles.rows
        if height.constant is None:
            self._emit_dynamic_tiles(builder, height)
        else:
            self._emit_tiles(builder, ZERO, Axis(height // rows), rows)
            if rest := height.constant % rows:
                self._emit_tiles(builder, height - rest, Axis(1), rest)
        emit_sweep(builder, self._machine, self._epilogue)

    def _emit_dynamic_tiles(self, builder: Builder, height: Index) -> None:
        """Whole tiles, then lower ones. Those pay for their code only where weights are read."""
        rows = self._roles.rows
        if not self._packed or rows <= _LOWEST_TAIL:
            self._emit_tiles(builder, ZERO, Axis(ceildiv(height, rows)), rows, overhangs=True)
            return
        self._emit_tiles(builder, ZERO, Axis(height // rows), rows)
        done = height // rows * rows
        for lower in dict.fromkeys([min(rows - 1, _HIGHEST_TAIL), _LOWEST_TAIL]):
            # A tile of an even height also takes a rest of one row less.
            tiles = Axis((height - done + (1 - lower % 2)) // lower)
            self._emit_tiles(builder, done, tiles, lower, overhangs=True)
            done += tiles.extent * lower

    def _emit_panel(self, builder: Builder, fill: Store) -> None:
        if length := self._columns.length:
            # Stale lanes would be thrown away, but might be slow subnormals.
            with builder.when(length.expr < self._width):
                every = Axis(fill.tensor.size)
                zeros = Store(fill.tensor, every.index, const(0, self._dtype), (every,))
                emit_sweep(builder, self._machine, (zeros,))
        emit_sweep(builder, self._machine, (fill,))

    def _emit_tiles(
        self, builder: Builder, start: Index, tiles: Axis, rows: int, overhangs: bool = False
    ) -> None:
        lanes = self._machine.lanes(self._dtype)
        lane, first = Axis(lanes, "lane"), start + tiles.position * rows
        registers = Tensor("tile", self._dtype, (Index.of(rows * self._width),))
        slots = [lane.index + offset for offset in range(0, rows * self._width, lanes)]
        panels = [
            Rewriter({self._column: lane.index + offset})(self._panel)
            for offset in range(0, self._width, lanes)
        ]

        def write(tensor: Tensor, offset: Index, contents: list[Value]) -> None:
            stores = [
                Store(tensor, offset + at, x, ()) for at, x in zip(slots, contents, strict=True)
            ]
            emit_stores(builder, self._machine, stores, [lane])

        zeros, run = [const(0, self._dtype)] * len(slots), self._run()
        outside = self._depth[: self._depth.index(run.axis)] if run else ()
        narrow = within([run] if run else [])
        with builder.loop(tiles), ExitStack() as runs, ExitStack() as depth:
            scalars = [self._scalar(builder, first + row, overhangs) for row in range(rows)]
            products = [(narrow(x), narrow(panel)) for x in scalars for panel in panels]
            if run:
                write(self._totals, first * self._width, zeros)
                for axis in (*outside, run.outer):
                    runs.enter_context(builder.loop(axis))
                run.bind_length(builder)
            builder.allocate_registers(registers)
            write(registers, ZERO, zeros)
            for axis in narrow.loops(self._depth[len(outside) :]):
                depth.enter_context(builder.loop(axis))
            step = narrow.index(row_major(self._depth))
            self._prefetch(builder, tiles, step, is_tail=overhangs and rows < self._roles.rows)
            totals = [load(registers, at) for at in slots]
            write(
                registers,
                ZERO,
                [apply("fma", *x, y) for x, y in zip(products, totals, strict=True)],
            )
            depth.close()
            if run:
                earlier = (load(self._totals, first * self._width + at) for at in slots)
                totals = [apply("add", *pair) for pair in zip(earlier, totals, strict=True)]
            write(self._totals, first * self._width, totals)

    def _run(self) -> Block | None:
        """Cuts a long float32 sum into runs, along the innermost axis that makes it long."""
        inner = 1
        for axis in reversed(self._depth if self._dtype == "float32" else ()):
            extent, size = axis.extent.constant, max(1, _RUN // inner)
            if extent is None:
                return Block(axis, size)
            if extent * inner > 2 * _RUN:
                return fitted_block(axis, size) or Block(axis, size)
            inner *= extent
        return None

    def _scalar(self, builder: Builder, row: Index, overhangs: bool) -> Value:
        height = self._rows.inner.extent
        if overhangs:  # the last tile repeats the last row
            last = Axis(height, "row")
            builder.variables[last] = tirx.Min(builder.index(row), builder.index(height - 1))
            row = last.index
        return Rewriter({self._rows.inner: row})(self._narrow(self._roles.scalar))

    def _prefetch(self, builder: Builder, tiles: Axis, step: Index, is_tail: bool) -> None:
        """Spread the fetching of the next panel over this one's tiles, which reread the cache.

        A tail may be the only tile, so it fetches what it is about to read.
        """
        count = tiles.extent.constant
        if not self._packed or count in (0, 1):
            return
        tensor, depth, width = self._packed.tensor, volume(self._depth), self._width
        line = CACHE_LINE // item_size(tensor.dtype)
        [current] = loads(
            [Rewriter(dict.fromkeys([self._column, *self._depth], ZERO))(self._panel)]
        )
        if is_tail:
            ahead = (step + _STEPS_AHEAD) * width
            offsets = range(0, width, line)
        else:
            share = self._share(builder, tiles.extent, line)
            ahead = depth * width + (tiles.position * depth + step) * share
            offsets = range(0, share.constant or 1, line)
        for offset in offsets:
            prefetch(builder, tensor, current.index + ahead + offset)

    def _share(self, builder: Builder, tiles: Index, line: int) -> Index:
        """The elements that each step of each tile fetches: at most a line, if it is dynamic."""
        if tiles.constant is not None:
            return Index.of(math.ceil(self._width / tiles.constant))
        share, wanted = Axis(line + 1, "share"), (tiles + self._width - 1) // tiles
        return builder.bind(share, tirx.Min(builder.index(wanted), integer(line)))
