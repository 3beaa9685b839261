from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tvm_ext import Error
from tvm_ext.geometry.dimensions import LAUNCH_AXES, BoundLoop, DimensionMap
from tvm_ext.geometry.index import Atom, Index, ceildiv

X = "threadIdx.x"
N, M = Atom().index, Atom().index


def loop(extent, axis=X, **marks):
    return BoundLoop(axis, Index.of(extent), **marks)


def summary(loops, **options):
    dimensions = DimensionMap(loops, **options)
    guarded = [dimensions.needs_guard(x) for x in loops]
    return set(dimensions[X].candidates), dimensions[X].exact, guarded


@pytest.mark.parametrize(
    ("extents", "padded", "size", "exact", "guarded"),
    [
        ([128, 128], False, {128}, True, [False, False]),
        ([3, 5], False, {5}, False, [True, False]),
        ([N, M], False, {N, M}, False, [True, True]),
        ([64], True, {64}, True, [False]),
        ([48], True, {64}, False, [True]),
        ([N, N + 1, N * 2 + 1], False, {N * 2 + 1}, False, [True, True, False]),
        ([N * M, M * N], False, {N * M}, True, [False, False]),
        ([N, 8], False, {N, 8}, False, [True, True]),
        ([N], True, {(N + 31) // 32 * 32}, False, [True]),
        ([20, 32], True, {32}, False, [True, False]),
    ],
)
def test_size_exactness_and_guards(extents, padded, size, exact, guarded):
    loops = [loop(extent, padded=padded) for extent in extents]
    assert summary(loops, shuffles=True) == (size, exact, guarded)


def test_padding_takes_both_a_mark_and_shuffles_and_is_for_thread_x_alone():
    assert DimensionMap([loop(48, padded=True)])[X].constant == 48
    assert DimensionMap([loop(48)], shuffles=True)[X].constant == 48
    rows = DimensionMap([loop(48, "threadIdx.y", padded=True)], shuffles=True)
    assert rows["threadIdx.y"].constant == 48


def test_axes_are_independent_and_an_unbound_one_is_unused_and_not_exact():
    dimensions = DimensionMap([loop(7, "blockIdx.y"), loop(3), loop(5)])
    assert [x for x in LAUNCH_AXES if dimensions[x].used] == ["blockIdx.y", X]
    assert [x for x in LAUNCH_AXES if dimensions[x].exact] == ["blockIdx.y"]


def test_only_launch_axes_can_be_bound_or_queried():
    with pytest.raises(Error, match=r"'vthread\.x' is not a launch axis"):
        DimensionMap([])["vthread.x"]
    with pytest.raises(Error, match="'serial' is not a launch axis"):
        DimensionMap([loop(4, "serial")])


def test_every_operand_of_an_extent_is_compared():
    quarters, eighths = ceildiv(N, 4), ceildiv(N, 8)
    size, exact, guarded = summary([loop(quarters), loop(eighths)])
    assert quarters in size and not exact and guarded[1]
    assert summary([loop(quarters), loop(ceildiv(N, 4))])[1]


def test_different_constants_give_one_answer_in_either_order():
    assert summary([loop(8), loop(4)]) == ({8}, False, [False, True])
    assert summary([loop(4), loop(8)]) == ({8}, False, [True, False])


def test_a_run_time_extent_of_whole_warps_needs_no_padding():
    assert summary([loop(N * 32, padded=True)], shuffles=True) == ({N * 32}, True, [False])


def test_broadcast_loops_never_count():
    assert summary([loop(1, broadcast=True)]) == (set(), False, [False])
    assert summary([loop(1, broadcast=True), loop(8)]) == ({8}, True, [False, False])


@pytest.mark.parametrize("extents", list(permutations([N, Index.of(8), N])))
def test_an_extent_known_to_be_a_constant_is_exact_in_any_order(extents):
    def at_most_if_n_is_8(*sizes):
        first, second = (size.rewrite(lambda _: Index.of(8)).constant for size in sizes)
        return first <= second

    loops = list(map(loop, extents))
    assert summary(loops, at_most=at_most_if_n_is_8) == ({8}, True, [False] * 3)


EXTENTS = st.builds(
    lambda a, b, c, d: (N * a + M * b + c) // d,
    *(st.integers(0, limit) for limit in (2, 2, 70)),
    st.sampled_from([1, 1, 4, 8]),
)


@given(st.lists(EXTENTS, min_size=1, max_size=4), st.booleans(), *[st.integers(0, 99)] * 2)
def test_what_is_claimed_holds_at_run_time(extents, padded, n, m):
    def value(size):
        return size.rewrite({N.atoms[0]: Index.of(n), M.atoms[0]: Index.of(m)}.get).constant

    loops = [loop(extent, padded=padded) for extent in extents]
    candidates, exact, guarded = summary(loops, shuffles=True)
    size, longest = max(map(value, candidates)), max(map(value, extents))
    assert size == (-(-longest // 32) * 32 if padded else longest)
    assert all(guard or value(x) == size for x, guard in zip(extents, guarded, strict=True))
    assert exact == (not any(guarded))
    assert summary(loops[::-1], shuffles=True) == (candidates, exact, guarded[::-1])
