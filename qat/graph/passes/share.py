"""Nodes that must have the same qparams get the union of their ranges."""

from collections import defaultdict
from dataclasses import replace

from qat.graph.plan import Context, Plan


def share_qparams(plan: Plan, _: Context) -> Plan:
    leaders = list(range(len(plan.nodes)))

    def leader_of(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    observed = [node for node in plan.nodes if node.fixed is None]
    # A state's range is the layer's, so all nodes that observe it are joined too.
    parts = [plan.nodes[i] for node in plan.nodes if node.is_stateful for _, i in node.inner]
    states = {part.observes: part.index for part in parts if part.fixed is None}
    for node in observed:
        for other in *node.shares_with, states.get(node.observes, node.index):
            leaders[leader_of(other)] = leader_of(node.index)

    groups: dict[int, set[str]] = defaultdict(set)
    for node in observed:
        if node.observes:
            groups[leader_of(node.index)].add(node.observes)
            for index in dict(node.inner).values():
                if plan.nodes[index].has_least_range:
                    groups[leader_of(index)].add(node.observes)
    ranges = {leader: tuple(sorted(names)) for leader, names in groups.items()}
    return plan.with_nodes(
        replace(node, ranges=ranges.get(leader_of(node.index), ())) for node in plan.nodes
    )


def pin_shared_scales(plan: Plan, _: Context) -> Plan:
    """Lowering may move an output's scale a little, unless that would part it from another's."""
    pinned = {
        node.ranges
        for node in plan.nodes
        if len(node.ranges) > 1 or len(node.shares_with) > 1 or node.tie or node.state
    }
    return plan.with_nodes(
        replace(node, spec=node.spec._replace(keeps_scale=True))
        if node.spec and (node.fixed or node.is_stateful or node.ranges in pinned - {()})
        else node
        for node in plan.nodes
    )


def mark_shared_weights(plan: Plan, _: Context) -> Plan:
    """Calls with one set of weights at several ranges, which might each round it their own way.

    Calls at the same ranges do not count, or the rounding would depend on the length of a loop.
    """
    layers = [node for node in plan.nodes if node.op and node.op.has_weight_matrix and node.traced]
    ranges = defaultdict(set)
    for node in layers:
        ends = node, *(plan.nodes[index] for index in node.inputs if index is not None)
        ranges[node.traced[0].constants].add(tuple(end.fixed or end.ranges for end in ends))
    shared = {node.index for node in layers if len(ranges[node.traced[0].constants]) > 1}
    return plan.with_nodes(
        replace(node, spec=node.spec._replace(shares_weights=True))
        if node.spec and node.index in shared
        else node
        for node in plan.nodes
    )
