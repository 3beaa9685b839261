"""Where the dimensions of a broadcast's operands sit in its result."""

from collections.abc import Sequence
from itertools import pairwise

from tvm_ext.errors import Error

Placement = tuple[int, ...]
"""For each dimension of an operand, the dimension of the result that it pairs with."""


def align(ranks: Sequence[int], axis: int = -1) -> list[Placement]:
    """Align operands on the right, or start those of lower rank at dimension `axis`."""
    rank = max(ranks)
    if axis == -1:
        return [tuple(range(rank - own, rank)) for own in ranks]
    slack = rank - min(ranks)
    if not 0 <= axis <= slack:
        raise Error(f"axis must be -1 or from 0 to the rank difference, {slack}, not {axis}")
    return [tuple(range(rank) if own == rank else range(axis, axis + own)) for own in ranks]


def place(rank: int, result_rank: int, axes: Sequence[int] | None) -> Placement:
    """Check an explicit placement, in which negative axes count from the end."""
    if rank > result_rank:
        raise Error(f"rank {rank} cannot be broadcast to rank {result_rank}")
    if axes is None:
        return align([rank, result_rank])[0]
    if len(axes) != rank:
        raise Error(f"broadcast_axes needs one entry for each of {rank} dimensions: {list(axes)}")
    if not all(-result_rank <= axis < result_rank for axis in axes):
        raise Error(f"broadcast_axes {list(axes)} is out of range for rank {result_rank}")
    placement = tuple(axis % result_rank for axis in axes)
    if any(left >= right for left, right in pairwise(placement)):
        raise Error(f"broadcast_axes must increase, but is {list(axes)}")
    return placement
