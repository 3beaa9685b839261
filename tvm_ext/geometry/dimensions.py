"""The parallel dimension map: how large each axis of a launch is, and which loops fill it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tvm_ext.errors import Error
from tvm_ext.geometry.index import Index, ceildiv

WARP = 32
GRID_AXES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
BLOCK_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")
LAUNCH_AXES = GRID_AXES + BLOCK_AXES

Proof = Callable[[Index, Index], bool]
"""Whether the first size is provably no larger than the second."""


@dataclass(frozen=True)
class BoundLoop:
    axis: str
    extent: Index
    broadcast: bool = False
    """It does the same at every index, so it fits any size."""
    padded: bool = False
    """It asks for whole warps, should the launch have shuffles."""


@dataclass(frozen=True)
class Dimension:
    candidates: tuple[Index, ...] = ()
    """The size is the largest of these, and none is provably below another."""
    exact: bool = False

    @property
    def used(self) -> bool:
        return bool(self.candidates)

    @property
    def constant(self) -> int | None:
        return self.candidates[0].constant if len(self.candidates) == 1 else None

    @property
    def whole_warps(self) -> bool:
        return self.used and all(size % WARP == 0 for size in self.candidates)


def _never_larger(first: Index, second: Index) -> bool:
    return (second - first).nonnegative


class DimensionMap:
    """The size of an axis is its largest extent. It is exact if every extent provably equals that.

    extents       size         exact    guarded
    128, 128      128          yes      none
    3, 5          5            no       the first
    n, m          max(n, m)    no       both
    48, padded    64           no       it
    """

    def __init__(
        self, loops: Iterable[BoundLoop], shuffles: bool = False, at_most: Proof = _never_larger
    ) -> None:
        self._at_most = lambda first, second: first == second or at_most(first, second)
        bound: dict[str, list[BoundLoop]] = {axis: [] for axis in LAUNCH_AXES}
        for loop in loops:
            bound[_checked(loop.axis)].append(loop)
        self._dimensions = {}
        for axis, own in bound.items():
            extents = sizes = list(dict.fromkeys(x.extent for x in own if not x.broadcast))
            if axis == "threadIdx.x" and shuffles and any(loop.padded for loop in own):
                sizes = [ceildiv(extent, WARP) * WARP for extent in extents]
            candidates = self._largest(sizes)
            exact = bool(extents) and all(self._fills(extent, candidates) for extent in extents)
            self._dimensions[axis] = Dimension(candidates, exact)

    def __getitem__(self, axis: str) -> Dimension:
        return self._dimensions[_checked(axis)]

    def needs_guard(self, loop: BoundLoop) -> bool:
        """Whether the loop's body must be under `index < extent`."""
        return not loop.broadcast and not self._fills(loop.extent, self[loop.axis].candidates)

    def _fills(self, extent: Index, candidates: Iterable[Index]) -> bool:
        return all(self._at_most(size, extent) for size in candidates)

    def _largest(self, sizes: Iterable[Index]) -> tuple[Index, ...]:
        """In an order of their own, constants first, so that the order of the loops is no input."""
        kept: list[Index] = []
        for size in sorted(sizes, key=lambda size: (size.constant is None, repr(size))):
            if not any(self._at_most(size, other) for other in kept):
                kept = [*(other for other in kept if not self._at_most(other, size)), size]
        return tuple(kept)


def _checked(axis: str) -> str:
    if axis not in LAUNCH_AXES:
        raise Error(f"{axis!r} is not a launch axis; those are {', '.join(LAUNCH_AXES)}")
    return axis
