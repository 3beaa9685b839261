"""From what a user calls a target to TVM's."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from tvm.target import Target, codegen

from tvm_ext.errors import Error, first_line
from tvm_ext.runtime import nvcc

TargetLike: TypeAlias = str | Mapping[str, Any] | Target

# LLVM's features include tuning hints; these are the instruction sets that our kernels can use.
_INSTRUCTIONS = re.compile(r"(avx|s?sse[0-9]|bmi|sve).*|fma4?|f16c|xop|gfni|fullfp16|dotprod")


def resolve_target(target: TargetLike) -> Target:
    """The string "llvm" means this CPU, not a generic one; "cuda" the GPU present, else sm_80."""
    if isinstance(target, str) and target == "llvm":
        return Target({"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu()})
    options = {"kind": "cuda"} if isinstance(target, str) and target == "cuda" else target
    if isinstance(options, Mapping):
        options = dict(options)
        if options.get("kind") == "cuda" and "arch" not in options:
            options["arch"] = nvcc.device_arch()
    try:
        resolved = Target(options)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"{target!r} is not a TVM target: {first_line(error)}") from None
    if resolved.kind.name not in ("llvm", "cuda"):
        raise Error(f"there are no schedules for {resolved.kind.name!r}; use 'llvm' or 'cuda'")
    return resolved if is_cpu(resolved) or resolved.host else resolved.with_host(Target("llvm"))


def is_cpu(target: Target) -> bool:
    return target.kind.name == "llvm"


def missing_here(target: Target) -> str | None:
    """Why code for `target` cannot run on this machine, where it would die of a signal."""
    if not is_cpu(target):
        return nvcc.missing_for_gpu()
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
