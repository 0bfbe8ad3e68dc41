"""The nodes of plans as the layers that a user sees."""

from collections import Counter
from typing import Any

from qat.graph.plan import Plan, PlanNode


class LayerNames:
    """Names nodes alike in every plan, whatever the length of its loops.

    Calls that share a range are one layer. A node with no range of its own is known by its inputs.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], str] = {}
        self._counts: Counter[str] = Counter()

    def of(self, plan: Plan) -> dict[int, str]:
        names: dict[int, str] = {}
        for node in plan.nodes:
            sources = (plan.nodes[i].observes or names[i] for i in node.inputs if i is not None)
            key = node.name, describe(node), node.kind, node.observes or frozenset(sources)
            if key not in self._known:
                self._counts[node.name] += 1
                count = self._counts[node.name]
                self._known[key] = node.name if count == 1 else f"{node.name} #{count}"
            names[node.index] = self._known[key]
        return names


def describe(node: PlanNode) -> str:
    if node.spec is None:
        return "input" if node.traced else "inner"
    fused = [traced.op.name for traced in node.traced[1:] if traced.op]
    return "+".join(dict.fromkeys([node.spec.op.name, *fused]))
