"""Strided regions: ordered sets of elements of a flat tensor, merged and turned into views."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import NamedTuple

from tvm_ext.errors import Error


class Level(NamedTuple):
    """`count` repetitions, each `stride` elements after the last. A stride of 0 repeats."""

    stride: int
    count: int  # type: ignore[assignment]  # Hides tuple.count, which a level has no use for.


_NO_ELEMENTS = (Level(1, 0),)


@dataclass(frozen=True, slots=True)
class Region:
    """The sequence `offset + sum(index * stride)`, with the first level's index varying fastest.

    No levels means one element. Levels that run once are dropped, and every empty region
    has the single level 1x0.
    """

    offset: int
    levels: tuple[Level, ...] = ()

    def __post_init__(self) -> None:
        levels = tuple([Level(stride, count) for stride, count in self.levels if count != 1])
        if self.offset < 0 or any(stride < 0 or count < 0 for stride, count in levels):
            raise Error(f"a region's offset, strides and counts cannot be negative: {self}")
        if any(level.count == 0 for level in levels):
            levels = _NO_ELEMENTS
        object.__setattr__(self, "levels", levels)

    @classmethod
    def interval(cls, start: int, stop: int) -> "Region":
        """The elements from `start` up to, but not including, `stop`."""
        return cls(start, (Level(1, stop - start),))

    @property
    def size(self) -> int:
        """The number of elements, repeats included."""
        return prod(level.count for level in self.levels)

    @property
    def run_length(self) -> int:
        """The length of the contiguous innermost level, or 1 if it is not contiguous."""
        return self.levels[0].count if self._is_contiguous_inside else 1

    @property
    def run_count(self) -> int:
        return self.size // self.run_length if self.size else 0

    @property
    def final_offset(self) -> int:
        """Where one more repetition of the outermost level would start. It is not a bound."""
        if not self.levels:
            return self.offset + 1
        return self.offset + self.levels[-1].stride * self.levels[-1].count

    def runs(self) -> list[range]:
        """One interval per run, in order. Runs that happen to touch are not joined."""
        if not self.size:
            return []
        length = self.run_length
        outer_levels = self.levels[1:] if self._is_contiguous_inside else self.levels
        return [range(start, start + length) for start in _expand(self.offset, outer_levels)]

    def elements(self) -> list[int]:
        return _expand(self.offset, self.levels)

    @property
    def _is_contiguous_inside(self) -> bool:
        return bool(self.levels) and self.levels[0].stride == 1


def _expand(offset: int, levels: tuple[Level, ...]) -> list[int]:
    offsets = [offset]
    for stride, count in levels:
        offsets = [inner + index * stride for index in range(count) for inner in offsets]
    return offsets


def merge_regions(regions: Iterable[Region]) -> tuple[list[Region], bool]:
    """Greedily join neighbours, keeping the element sequence. Also says if anything changed.

    Before:  [0,2)  [8,10)  [16,18)
    After:   0, [1x2, 8x3]
    """
    given = list(regions)
    merged = [region for region in given if region.size]
    while len(swept := _sweep(merged)) < len(merged):
        merged = swept
    return merged, len(merged) < len(given)


def _sweep(regions: list[Region]) -> list[Region]:
    result = regions[:1]
    for region in regions[1:]:
        joined = _join(result[-1], region)
        if joined is None:
            result.append(region)
        else:
            result[-1] = joined
    return result


def _join(first: Region, second: Region) -> Region | None:
    """The one region that lists `first` and then `second`, if a merging rule finds it."""
    gap = second.offset - first.offset
    if gap < 0:
        return None
    if first.levels and second.offset == first.final_offset:
        inner, outer = first.levels[:-1], first.levels[-1]
        if second.levels == inner:
            return Region(first.offset, (*inner, Level(outer.stride, outer.count + 1)))
        if second.levels and second.levels[:-1] == inner:
            stride, count = second.levels[-1]
            if stride == outer.stride:
                return Region(first.offset, (*inner, Level(stride, outer.count + count)))
    if first.levels == second.levels:
        return Region(first.offset, (*first.levels, Level(gap, 2)))
    if second.levels and second.levels[:-1] == first.levels and second.levels[-1].stride == gap:
        return Region(first.offset, (*first.levels, Level(gap, second.levels[-1].count + 1)))
    return None


def regions_of(offsets: Iterable[int]) -> list[Region]:
    """The merged regions that list `offsets`, in order."""
    return merge_regions(_progressions(map(int, offsets)))[0]


def _progressions(offsets: Iterable[int]) -> Iterator[Region]:
    """The first sweep over single elements, without building a region for each."""
    start = stride = count = 0
    for offset in offsets:
        if count == 1 and offset >= start:
            stride, count = offset - start, 2
        elif count > 1 and offset == start + stride * count:
            count += 1
        else:
            if count:
                yield Region(start, (Level(stride, count),))
            start, count = offset, 1
    if count:
        yield Region(start, (Level(stride, count),))


@dataclass(frozen=True)
class View:
    """Elements of a flat tensor that can be reached without a gather. In NumPy:

    `flat[start : start + prod(shape)].reshape(shape)[slices].transpose(permutation).ravel()`
    """

    start: int
    shape: tuple[int, ...]
    slices: tuple[slice, ...]
    permutation: tuple[int, ...]


def as_view(region: Region, tensor_size: int) -> View | None:
    """The region as a reshape, slice and transpose of the tensor, or None if it is not one."""
    if not region.size:
        return _contiguous_view(range(0))
    levels = list(region.levels)
    if all(level.stride != 1 for level in levels):
        levels.insert(0, Level(1, 1))
    by_stride = sorted(levels)
    sizes = _dimension_sizes(by_stride)
    if sizes is None:
        return None

    start = region.offset
    slices = []
    for (stride, count), size in zip(by_stride, sizes, strict=True):
        first = start // stride % size
        if first + count > size:
            first = 0
        start -= first * stride
        slices.append(slice(first, first + count))
    if start + prod(sizes) > tensor_size:
        return None

    # Levels are listed innermost first, and a tensor's dimensions outermost first.
    dimensions = by_stride[::-1]
    permutation = tuple(dimensions.index(level) for level in reversed(levels))
    return View(start, tuple(sizes[::-1]), tuple(slices[::-1]), permutation)


def _dimension_sizes(by_stride: list[Level]) -> list[int] | None:
    """The sizes, innermost first, of a dense tensor with these strides that holds each level."""
    sizes = []
    for inner, outer in pairwise(by_stride):
        if inner.stride in (0, outer.stride) or outer.stride % inner.stride:
            return None
        size = outer.stride // inner.stride
        if inner.count > size:
            return None
        sizes.append(size)
    return [*sizes, by_stride[-1].count]


def _contiguous_view(run: range) -> View:
    return View(run.start, (len(run),), (slice(0, len(run)),), (0,))


def slice_plan(regions: Iterable[Region], tensor_size: int) -> list[View]:
    """Views whose concatenation lists the regions: one a region, or failing that one a run."""
    views = []
    for region in regions:
        if not region.size:
            continue
        last = region.offset + sum(stride * (count - 1) for stride, count in region.levels)
        if last >= tensor_size:
            raise Error(f"element {last} is outside a tensor of {tensor_size} elements")
        view = as_view(region, tensor_size)
        views += [view] if view else [_contiguous_view(run) for run in region.runs()]
    return views
