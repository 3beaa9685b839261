"""What the rules of all targets have in common."""

from tvm import tirx

RULE = "tvm_ext.rule"
RANGE = "tvm_ext.range"
"""The function attributes that name the rules of a kernel, and give its launch range."""
DECLINED = "tvm_ext.declined"
"""The function attribute in which passes and rules say what they did not do, and why."""


class Declined(Exception):
    """A rule does not apply, and the next is tried. The message says why."""


def declined(function: tirx.PrimFunc) -> list[str]:
    return [str(reason) for reason in function.attrs.get(DECLINED, [])]


def with_declined(function: tirx.PrimFunc, reasons: list[str]) -> tirx.PrimFunc:
    every = list(dict.fromkeys(declined(function) + reasons))
    return function.with_attr(DECLINED, every) if every else function
