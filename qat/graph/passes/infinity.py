"""No range holds minus infinity, so what has it may go only to ops that pass over it."""

from dataclasses import replace

from qat.core.op import Movement
from qat.graph.plan import Context, Plan
from qat.graph.trace import Problem

_HINT = "Use a finite value there."


def check_infinities(plan: Plan, _: Context) -> Plan:
    nodes, readers = list(plan.nodes), plan.readers()

    def is_dropped(index: int) -> bool:
        ops = [(reader, plan.nodes[reader].op) for reader in readers[index]]
        return index not in plan.ends and all(
            op is None or op.takes_maximum or (isinstance(op, Movement) and is_dropped(reader))
            for reader, op in ops
        )

    for node in plan.nodes:
        if node.op and node.op.gives_infinity and not is_dropped(node.index):
            problem = Problem(f"{node.op.name} is covered only before a maximum or max pool", _HINT)
            nodes[node.index] = replace(node, problem=problem)
    return plan.with_nodes(nodes)
