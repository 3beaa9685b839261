"""Layout inference for broadcasts. Capitals are axes; `16c` is a block of 16 along C."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tvm_ext.errors import Error

_AXIS = re.compile(r"[A-Z]|[1-9][0-9]*[a-z]")


class Layouts(NamedTuple):
    """The layout of a result, and the one that each operand must have. None is no layout."""

    output: str | None
    inputs: tuple[str | None, ...]


def layout_axes(layout: str) -> list[str]:
    """N, C, H, W and 16c for NCHW16c."""
    axes = _AXIS.findall(layout)
    letters = [axis[-1] for axis in axes]
    if "".join(axes) != layout or len(set(letters)) != len(letters):
        raise Error(f"layout {layout!r} is not a list of distinct axes such as NCHW16c")
    for letter in letters:
        if letter.upper() not in letters:
            raise Error(f"layout {layout!r} splits an axis {letter.upper()} that it does not have")
    return axes


def layout_rank(layout: str) -> int:
    return len(layout_axes(layout))


def blocks(layout: str) -> dict[str, int]:
    """The axes that are split, and their block sizes: {"C": 16} for NCHW16c."""
    return {axis[-1].upper(): int(axis[:-1]) for axis in layout_axes(layout) if len(axis) > 1}


def common_layout(ranks: Sequence[int], layouts: Sequence[str | None]) -> Layouts:
    """The layout with most axes, the first among equals, is required of every tensor."""
    winner = max(filter(None, layouts), key=layout_rank, default=None)
    for rank, layout in zip(ranks, layouts, strict=True):
        if layout and layout_rank(layout) != rank:
            raise Error(f"layout {layout} does not describe an operand of rank {rank}")
        if winner and rank > layout_rank(winner):
            raise Error(f"an operand of rank {rank} with no layout does not fit layout {winner}")
    return Layouts(winner, (winner,) * len(layouts))
