"""Brings the nodes of each turn of a loop together.

A model may slice all its frames before the loop, as `unbind` does, and prepare all its results
after it, as `stack` does.
"""

from collections import Counter
from dataclasses import replace

from qat.tflite import ops
from qat.tflite.graph import Graph, Node, Tensor


def with_flat_joins(graph: Graph) -> list[Node]:
    """The nodes, with each tree of concatenations as one of any number of inputs."""
    readers, nodes = graph.readers(), dict[Tensor, Node]()
    for node in graph.nodes:
        if isinstance(node.operator, ops.Concatenation):
            parts: list[Tensor] = []
            for part in node.inputs:
                is_join = part in nodes and nodes[part].operator == node.operator
                parts += nodes.pop(part).inputs if is_join and len(readers[part]) == 1 else [part]
            node = replace(node, inputs=parts)
        nodes[node.output] = node
    return list(nodes.values())


def by_turns(graph: Graph, least_turns: int) -> list[Node]:
    """What comes from one frame alone is put off, and what only goes to be joined is done early."""
    writers = {tensor: node for node in graph.nodes for tensor in node.outputs}
    late = _from_one_frame(graph, writers, least_turns)
    early = _only_joined(graph, least_turns) - late
    keys: dict[Node, tuple[int, ...]] = {}
    for position, node in enumerate(graph.nodes):
        source = writers.get(node.computed_inputs[0]) if node in early else None
        keys[node] = (*keys[source], position) if source else (position,)

    ordered: list[Node] = []

    def add_ancestors(tensor: Tensor) -> None:
        needed, pending = [], [tensor]
        while pending:
            if (node := writers.get(pending.pop())) in late:
                late.remove(node)
                needed.append(node)
                pending += node.inputs
        ordered.extend(sorted(needed, key=keys.__getitem__))

    for node in sorted((node for node in graph.nodes if node not in late), key=keys.__getitem__):
        for tensor in node.inputs:
            add_ancestors(tensor)
        ordered.append(node)
    for tensor in graph.outputs.values():
        add_ancestors(tensor)
    return ordered


def _from_one_frame(graph: Graph, writers: dict[Tensor, Node], least_turns: int) -> set[Node]:
    slices = Counter(node.inputs[0] for node in graph.nodes if isinstance(node.operator, ops.Slice))
    frames: dict[Node | None, Node] = {}
    for node in graph.nodes:
        sources = {frames.get(writers.get(tensor)) for tensor in node.computed_inputs}
        if isinstance(node.operator, ops.Slice) and slices[node.inputs[0]] >= least_turns:
            frames[node] = node
        elif len(sources) == 1 and (frame := sources.pop()):
            frames[node] = frame
    return {node for node in frames if node}


def _only_joined(graph: Graph, least_turns: int) -> set[Node]:
    readers, found = graph.readers(), set[Node]()

    def joins(node: Node | None) -> bool:
        is_join = node is not None and isinstance(node.operator, ops.Concatenation)
        return node in found or (node is not None and is_join and len(node.inputs) >= least_turns)

    for node in reversed(graph.nodes):
        if len(node.computed_inputs) == len(node.outputs) == 1 and all(
            map(joins, readers[node.output])
        ):
            found.add(node)
    return found
