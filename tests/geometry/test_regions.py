from itertools import product
from math import prod

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tvm_ext import Error
from tvm_ext.geometry.regions import (
    Level,
    Region,
    View,
    as_view,
    merge_regions,
    regions_of,
    slice_plan,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def region(offset, *levels):
    return Region(offset, tuple(Level(*level) for level in levels))


def intervals(starts, length):
    return [Region.interval(start, start + length) for start in starts]


def sequence(regions):
    """The definition of a region, written without `Region.elements`."""
    return [
        each.offset
        + sum(i * level.stride for i, level in zip(indices, each.levels[::-1], strict=True))
        for each in regions
        for indices in product(*(range(level.count) for level in each.levels[::-1]))
    ]


def read(views, tensor_size):
    flat = np.arange(tensor_size)
    return [
        element
        for view in views
        for element in flat[view.start : view.start + prod(view.shape)]
        .reshape(view.shape)[view.slices]
        .transpose(view.permutation)
        .ravel()
        .tolist()
    ]


@pytest.mark.parametrize(
    ("subject", "size", "run_length", "run_count", "final_offset"),
    [
        (region(7), 1, 1, 1, 8),
        (region(7, (1, 5)), 5, 5, 1, 12),
        (region(7, (0, 3)), 3, 1, 3, 7),
        (region(2, (1, 4), (10, 3)), 12, 4, 3, 32),
        (region(1, (4, 3), (1, 2)), 6, 1, 6, 3),
    ],
)
def test_counts(subject, size, run_length, run_count, final_offset):
    assert subject.size == size
    assert subject.run_length == run_length
    assert subject.run_count == run_count
    assert subject.final_offset == final_offset


def test_counts_of_one_are_dropped():
    assert region(3, (5, 1), (2, 4), (9, 1)) == region(3, (2, 4))
    assert Region.interval(3, 4) == Region(3)
    assert Region.interval(3, 6) == region(3, (1, 3))


def test_touching_runs_are_not_coalesced():
    assert region(0, (1, 2), (2, 2)).runs() == [range(0, 2), range(2, 4)]


@pytest.mark.parametrize("arguments", [(-1,), (0, (-1, 2)), (0, (1, -2))])
def test_negative_values_are_errors(arguments):
    with pytest.raises(Error, match="negative"):
        region(*arguments)


@pytest.mark.parametrize(
    ("regions", "expected"),
    [
        (
            intervals([0, 20, 40, 60, 80, 10, 30, 50, 70, 90], 10),
            region(0, (1, 10), (20, 5), (10, 2)),
        ),
        (intervals([0, 0, 0], 1), region(0, (0, 3))),
        (intervals([3, 7, 11, 15, 5, 9, 13, 17], 1), region(3, (4, 4), (2, 2))),
        (intervals([2, 6, 10, 14, 4, 8, 12, 16], 1), region(2, (4, 4), (2, 2))),
        (
            intervals([392 + 2 * k + 6272 * j for k in range(196) for j in range(4)], 2),
            region(392, (1, 2), (6272, 4), (2, 196)),
        ),
    ],
)
def test_worked_examples_merge_round_trip_and_slice(regions, expected):
    elements = sequence(regions)
    assert merge_regions(regions) == ([expected], True)
    assert regions_of(elements) == [expected]
    assert expected.runs() == [run for each in regions for run in each.runs()]
    for tensor_size in (max(elements) + 1, 2 * max(elements) + 1):
        assert read(slice_plan([expected], tensor_size), tensor_size) == elements


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (region(0, (1, 2), (8, 2)), region(16, (1, 2), (8, 3)), region(0, (1, 2), (8, 5))),
        (region(0, (1, 2)), region(5, (1, 2)), region(0, (1, 2), (5, 2))),
        (region(0, (1, 2), (8, 2)), region(16, (1, 2)), region(0, (1, 2), (8, 3))),
    ],
    ids=["add counts", "append a level", "one more repetition"],
)
def test_merging_rules(first, second, expected):
    assert merge_regions([first, second]) == ([expected], True)


def test_a_step_backwards_does_not_merge():
    regions = intervals([5, 0], 2)
    assert merge_regions(regions) == (regions, False)


def test_view_of_transposed_columns():
    columns = region(1, (4, 3), (1, 2))
    view = as_view(columns, 12)
    assert view == View(0, (3, 4), (slice(0, 3), slice(1, 3)), (1, 0))
    assert read([view], 12) == [1, 5, 9, 2, 6, 10]


@pytest.mark.parametrize(
    ("subject", "tensor_size"),
    [
        (region(1, (4, 3), (1, 2)), 11),
        (region(2, (4, 4), (2, 2)), 17),
        (region(0, (0, 3)), 100),
        (region(0, (2, 2), (2, 3)), 100),
        (region(0, (2, 2), (5, 3)), 100),
    ],
    ids=["11 elements", "17 elements", "zero stride", "equal strides", "strides do not divide"],
)
def test_fallback_is_one_view_per_run(subject, tensor_size):
    assert as_view(subject, tensor_size) is None
    plan = slice_plan([subject], tensor_size)
    assert len(plan) == subject.run_count
    assert read(plan, tensor_size) == sequence([subject])


def test_slicing_outside_the_tensor_is_an_error():
    with pytest.raises(Error, match="element 10 is outside a tensor of 10"):
        slice_plan([region(1, (4, 3), (1, 2))], 10)


def test_pitfall_adjacent_single_elements():
    assert merge_regions(intervals([0, 1], 1)) == ([region(0, (1, 2))], True)


def test_pitfall_prepending_tests_the_gap_not_the_final_offset():
    wrong = [region(0, (1, 2)), region(2, (1, 2), (8, 2))]
    assert merge_regions(wrong) == (wrong, False)
    assert sequence(wrong) == [0, 1, 2, 3, 10, 11]
    right = [region(0, (1, 2)), region(8, (1, 2), (8, 2))]
    assert merge_regions(right) == ([region(0, (1, 2), (8, 3))], True)


def test_pitfall_overlapping_runs_are_not_a_view():
    (merged,), _ = merge_regions(intervals([0, 2], 4))
    assert merged == region(0, (1, 4), (2, 2))
    assert as_view(merged, 6) is None
    assert read(slice_plan([merged], 6), 6) == [0, 1, 2, 3, 2, 3, 4, 5]


def test_pitfall_empty_interval_has_no_elements():
    empty = Region.interval(5, 5)
    assert (empty.size, empty.run_count, empty.runs(), empty.elements()) == (0, 0, [], [])
    assert slice_plan([empty], 3) == []
    assert read([as_view(empty, 3)], 3) == []
    assert merge_regions([Region(4), empty, Region(6)]) == ([region(4, (2, 2))], True)


def test_pitfall_empty_list():
    assert merge_regions([]) == ([], False)
    assert regions_of([]) == []


def test_a_large_transpose_is_one_region():
    offsets = np.arange(100_000).reshape(40, 50, 50).transpose(2, 0, 1).ravel()
    assert regions_of(offsets) == [region(0, (50, 2000), (1, 50))]


any_level = st.builds(Level, st.sampled_from([0, 1, 2, 3, 4, 8, 16, 32]), st.integers(0, 4))
any_levels = st.lists(any_level, max_size=3).map(tuple)


@st.composite
def near_misses(draw):
    """Neighbours with related levels and offsets, since unrelated ones hardly ever merge."""
    inner = draw(any_levels)
    regions = [Region(draw(st.integers(0, 8)), inner)]
    for _ in range(draw(st.integers(1, 5))):
        last, outer = regions[-1], draw(any_level)
        levels = [inner, (*inner, outer), last.levels, last.levels[:-1]]
        offsets = [last.final_offset, last.offset + outer.stride, draw(st.integers(0, 20))]
        regions.append(Region(draw(st.sampled_from(offsets)), draw(st.sampled_from(levels))))
    return regions


@seeded
@given(near_misses())
def test_merging_keeps_element_order_and_is_stable(regions):
    merged, changed = merge_regions(regions)
    assert sequence(merged) == sequence(regions)
    assert changed == (merged != regions)
    assert merge_regions(merged) == (merged, False)


@seeded
@given(st.lists(st.integers(0, 6), max_size=24))
def test_regions_of_offsets_equals_merging_single_elements(offsets):
    regions = regions_of(offsets)
    assert sequence(regions) == offsets
    assert regions == merge_regions(map(Region, offsets))[0]


@seeded
@given(st.builds(Region, st.integers(0, 40), any_levels), st.integers(1, 40))
def test_views_equal_numpy_indexing(subject, slack):
    elements = sequence([subject])
    tensor_size = max(elements, default=0) + slack
    assert subject.elements() == elements
    assert [element for run in subject.runs() for element in run] == elements
    assert read(slice_plan([subject], tensor_size), tensor_size) == elements
