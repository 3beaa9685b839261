"""What a rule is given besides its nest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tvm_ext.kernel.nests import Nest
from tvm_ext.kernel.values import Tensor
from tvm_ext.schedules.cpu.caches import Stream
from tvm_ext.schedules.cpu.clusters import clusters
from tvm_ext.schedules.cpu.machine import Machine
from tvm_ext.schedules.cpu.packing import Packed
from tvm_ext.schedules.cpu.tasks import Plan
from tvm_ext.schedules.rule import Declined

Rule = Callable[[Nest, "Context"], Plan]


@dataclass
class Context:
    machine: Machine
    rules: Sequence[Rule]
    streamed: Mapping[Tensor, Stream]
    """Outputs that should pass the caches by."""
    temporaries: list[Tensor] = field(default_factory=list)
    """Tensors that one phase of the kernel writes for another."""
    packed: list[Packed] = field(default_factory=list)
    declined: list[str] = field(default_factory=list)

    def schedule(self, nest: Nest) -> Plan:
        """Give each independent part of a nest to the first rule that takes it."""
        return Plan.together([self._apply_rules(cluster) for cluster in clusters(nest)])

    def _apply_rules(self, nest: Nest) -> Plan:
        *special, general = self.rules
        for rule in special:
            try:
                return rule(nest, self)
            except Declined as reason:
                self.declined.append(f"{rule.__module__.rpartition('.')[2]} rule: {reason}")
        return general(nest, self)
