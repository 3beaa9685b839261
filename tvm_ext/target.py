"""From what a user calls a target to TVM's."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from tvm.target import Target, codegen

from tvm_ext.errors import Error, first_line

TargetLike: TypeAlias = str | Mapping[str, Any] | Target

# LLVM's features include tuning hints; these are the instruction sets that our kernels can use.
_INSTRUCTIONS = re.compile(r"(avx|s?sse[0-9]|bmi|sve).*|fma4?|f16c|xop|gfni|fullfp16|dotprod")


def resolve_target(target: TargetLike) -> Target:
    """The string "llvm" means this CPU; TVM takes it for a generic one without vectors."""
    if isinstance(target, str) and target == "llvm":
        return Target({"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu()})
    try:
        return Target(dict(target) if isinstance(target, Mapping) else target)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"{target!r} is not a TVM target: {first_line(error)}") from None


def missing_here(target: Target) -> str | None:
    """Why code for `target` cannot run on this machine, where it would die of a signal."""
    triple, own = str(target.attrs.get("mtriple", "")), codegen.llvm_get_system_triple()
    if triple and triple.split("-")[0] != own.split("-")[0]:
        return f"the model was compiled for {triple}, but this machine is {own}"
    wanted, present = (
        set(codegen.llvm_get_cpu_features(x)) for x in (target, resolve_target("llvm"))
    )
    missing = sorted(name for name in map(str, wanted - present) if _INSTRUCTIONS.fullmatch(name))
    return (
        f"the model was compiled for {', '.join(missing)}, which this CPU lacks"
        if missing
        else None
    )
