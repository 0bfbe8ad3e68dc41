"""The states of stateful ops, on their way into the model and out of it."""

from collections.abc import Sequence
from dataclasses import replace

from qat.graph.naming import part_name
from qat.graph.plan import Context, Plan, PlanNode
from qat.numerics.scales import QScheme, QuantParams


def moves_behind(nodes: Sequence[PlanNode], index: int) -> list[PlanNode]:
    """A node, and those before it back to the first that does more than move values."""
    chain = [nodes[index]]
    while chain[-1].moves_input and (source := chain[-1].inputs[0]) is not None:
        chain.append(nodes[source])
    return chain


def with_kind(node: PlanNode, kind: QScheme | QuantParams) -> PlanNode:
    if node.given_range and isinstance(kind, QScheme):
        kind = kind.covering(*node.given_range)
    if isinstance(kind, QuantParams):
        return replace(node, fixed=kind, rounds=True)
    return replace(node, qscheme=kind, rounds=True)


def type_given_states(plan: Plan, _: Context) -> Plan:
    """An argument that is an initial state has the state's type and range."""
    nodes = list(plan.nodes)
    for node in plan.nodes:
        if node.spec is None or not node.is_stateful:
            continue
        states = node.spec.op.inner_tensors(node.spec).items()
        for source, (name, kind) in zip(node.inputs[1:], states, strict=False):
            if source is None:
                continue
            *moves, origin = moves_behind(nodes, source)
            if origin.spec is None and not (origin.state or origin.is_raw):
                origin = replace(origin, state="given")
                if source == node.inputs[1]:  # the first state is the node's own output
                    origin = replace(origin, given_range=origin.given_range or node.given_range)
                if all(each.is_quantized for each in (node, *moves)):
                    origin = replace(with_kind(origin, kind), observes=part_name(node.name, name))
                nodes[origin.index] = origin
    return plan.with_nodes(nodes)


def mark_states(plan: Plan, _: Context) -> Plan:
    """What is only copied from given states, or from final ones, is such a state too."""
    nodes = list(plan.nodes)
    for node in plan.nodes:
        kinds = {"" if source is None else nodes[source].state for source in node.inputs}
        if node.selected_state is not None:
            nodes[node.index] = replace(node, state="final")
        elif node.op and node.op.only_copies and len(kinds) == 1 and any(kinds):
            nodes[node.index] = replace(node, state=kinds.pop())
    return plan.with_nodes(nodes)
