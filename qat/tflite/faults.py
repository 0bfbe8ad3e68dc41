"""Takes a finished graph round the faults of the runtimes that its target promises."""

from collections.abc import Sequence

from qat.tflite.builder import Builder
from qat.tflite.graph import Graph, Node
from qat.tflite.simplify import simplify
from qat.tflite.target import Fault


def avoid_faults(builder: Builder) -> None:
    """No integer changes, so `eval()` has no need of it."""
    faults = [f for runtime in builder.target.exact_on for f in runtime.faults if f.rewrite]
    if any(fault.strikes(node) for node in builder.graph.walk() for fault in faults):
        _rewrite(builder, builder.graph, faults)
        simplify(builder.graph)


def _rewrite(builder: Builder, graph: Graph, faults: Sequence[Fault]) -> None:
    graph.nodes = [new for node in graph.nodes for new in _in_place_of(builder, node, faults)]


def _in_place_of(builder: Builder, node: Node, faults: Sequence[Fault]) -> list[Node]:
    for subgraph in node.subgraphs:
        _rewrite(builder, subgraph, faults)
    rewrite = next((fault.rewrite for fault in faults if fault.strikes(node)), None)
    if rewrite is None:
        return [node]
    inner = builder.subgraph("rewritten")
    inner.scope, nodes = node.output.name, inner.graph.nodes
    result = rewrite(inner, node)
    if not nodes or nodes[-1].output is not result or result.shape != node.output.shape:
        inner.copy(result, node.output.shape)
    nodes[-1].outputs = node.outputs
    _rewrite(builder, inner.graph, faults)  # the new nodes may meet other faults
    return inner.graph.nodes
