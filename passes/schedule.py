"""Schedules every kernel of a module for a target."""

from collections.abc import Hashable

import numpy as np
import tvm
from tvm import IRModule, ir, relax, tirx, transform

from tvm_ext.errors import Error
from tvm_ext.kernel.values import Tensor
from tvm_ext.passes.dataflow import Launch, Segment, rewrite_segments
from tvm_ext.schedules.cpu import general
from tvm_ext.schedules.cpu.kernel import Scheduled, schedule_kernel
from tvm_ext.schedules.cpu.machine import Machine
from tvm_ext.schedules.cpu.packing import Packed
from tvm_ext.schedules.rule import RULE, declined, with_declined
from tvm_ext.target import TargetLike, resolve_target


def Schedule(target: TargetLike = "llvm") -> transform.Pass:
    """Give each called function vectors, threads and packed weights, by rule.

    A function's "tvm_ext.rule" names the rules that took it, and its "tvm_ext.declined" says why
    the others did not. One that is not a list of plain loop nests gets a general schedule.
    """
    resolved = resolve_target(target)
    if resolved.kind.name != "llvm":
        raise Error(f"there are no schedules for target kind {resolved.kind.name!r}; use 'llvm'")
    machine = Machine.of(resolved)

    def run(mod: IRModule, _context: transform.PassContext) -> IRModule:
        mod = rewrite_segments(mod, _Scheduler(machine), relax.BindingBlock)
        for name, function in mod.functions_items():
            if isinstance(function, tirx.PrimFunc) and RULE not in function.attrs:
                mod[name] = general.schedule(function).with_attr(RULE, "general")
        return mod

    return transform.module_pass(run, opt_level=0, name="Schedule")


class _Scheduler:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._done: dict[Hashable, tuple[Launch, Scheduled, ir.GlobalVar]] = {}

    def __call__(self, segment: Segment) -> None:
        for step in segment.steps:
            if isinstance(step, Launch):
                self._schedule(segment, step)
            else:
                segment.keep(step)

    def _schedule(self, segment: Segment, launch: Launch) -> None:
        key = _signature(segment, launch)
        if key not in self._done:
            scheduled = schedule_kernel(launch.stages, launch.inputs, launch.outputs, self._machine)
            function = with_declined(scheduled.function, declined(launch.function))
            self._done[key] = (
                launch,
                scheduled,
                segment.add(function, f"{launch.name.name_hint}_cpu"),
            )
        first, scheduled, name = self._done[key]
        own = dict(zip(first.inputs, launch.inputs, strict=True))
        arguments = [own[tensor] for tensor in scheduled.inputs]
        arguments += [_pack(packed, own[packed.source]) for packed in scheduled.packed]
        segment.call(name, [*arguments, *scheduled.sizes], launch.outputs, launch.sources)


def _signature(segment: Segment, launch: Launch) -> Hashable:
    """All that a schedule depends on, so that identical layers are scheduled once."""

    def describe(argument: Tensor | ir.Expr) -> Hashable:
        if not isinstance(argument, Tensor):
            return segment.symbols.size(argument)
        contents = (
            argument.constant is not None
            if argument.literal is None
            else argument.literal.tobytes()
        )
        return launch.inputs.index(argument), argument.shape, contents

    return launch.name, *map(describe, launch.arguments), *(x.shape for x in launch.outputs)


def _pack(packed: Packed, source: Tensor) -> ir.Expr:
    assert source.constant is not None
    array = np.empty([size.offset for size in packed.tensor.shape], source.constant.dtype)
    packed.fill(array, source.constant)
    return relax.const(tvm.runtime.tensor(array), source.dtype)
