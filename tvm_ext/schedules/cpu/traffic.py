"""Plans a task's memory traffic, so that it goes on while the task computes."""

from collections.abc import Collection, Iterable, Sequence

from tvm_ext.kernel import costs, nests
from tvm_ext.kernel.nests import Nest, Rewriter, Store
from tvm_ext.kernel.values import Tensor, Value, item_size
from tvm_ext.schedules.cpu.caches import Hints, starts_line
from tvm_ext.schedules.cpu.machine import CACHE_LINE
from tvm_ext.schedules.cpu.tasks import Block, work_of

_BEYOND_SECOND_CACHE = 1 << 20
_WORTH_SHARING = 4
"""Instructions that stores have in common, from which they stay in one sweep."""


def with_hints(
    sweeps: Sequence[Nest], blocks: Sequence[Block], streamed: Collection[Tensor]
) -> list[tuple[Nest, Hints]]:
    """The busiest sweep prefetches what the next task reads and what later sweeps write."""
    sweeps = [part for sweep in sweeps for part in _one_stream_each(sweep, streamed)]
    streams = [
        next((x.tensor for x in sweep if _can_stream(x, streamed)), None) for sweep in sweeps
    ]
    ahead: list[list[Value]] = [[] for _ in sweeps]
    tasks = [block.outer for block in blocks if block.outer.extent != 1]
    if tasks:
        following = Rewriter({tasks[-1]: tasks[-1].index + 1})
        busiest = sweeps.index(max(sweeps, key=work_of))
        reduces = any(store.value.op == "reduce" for sweep in sweeps for store in sweep)
        seen: list[Value] = []
        for position, sweep in enumerate(sweeps):
            host = busiest if reduces else position
            needed = [*map(following, nests.loads(sweep))]
            needed += [
                x.loaded for x in sweep if position > host and x.tensor is not streams[position]
            ]
            for node in needed:
                if _is_far(node) and node.axes == sweeps[host][0].loops.union(tasks):
                    if not _is_beside(node, seen):
                        seen.append(node)
                        ahead[host].append(node)
    return [(x, Hints(*hints)) for x, *hints in zip(sweeps, ahead, streams, strict=True)]


def _can_stream(store: Store, streamed: Collection[Tensor]) -> bool:
    """Whether the store's rows start on cache lines."""
    if store.tensor not in streamed or store.value.op == "reduce":
        return False
    along = next((axis for axis in store.axes if store.index.stride(axis) == 1), None)
    return along is not None and starts_line(store.tensor, store.index - along.index)


def _one_stream_each(sweep: Nest, streamed: Collection[Tensor]) -> list[Nest]:
    if not all(_can_stream(store, streamed) for store in sweep):
        return [sweep]
    apart = sum(costs.arithmetic([store.value]) for store in sweep)
    shared = apart - costs.arithmetic(store.value for store in sweep)
    return [sweep] if shared >= _WORTH_SHARING else [(store,) for store in sweep]


def _is_far(node: Value) -> bool:
    is_affine = node.op == "load" and node.index.strides is not None
    return is_affine and node.detail.bytes >= _BEYOND_SECOND_CACHE


def _is_beside(node: Value, others: Iterable[Value]) -> bool:
    """Whether another access walks the same cache lines."""
    gaps = ((node.index - x.index).constant for x in others if x.detail is node.detail)
    return any(gap is not None and abs(gap) * item_size(node.dtype) < CACHE_LINE for gap in gaps)
