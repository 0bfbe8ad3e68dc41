"""Takes a finished graph round the faults of its target's runtimes, and into its faster forms."""

from collections.abc import Sequence

from qat.tflite.builder import Builder
from qat.tflite.graph import Graph, Node
from qat.tflite.ops import Reshape
from qat.tflite.simplify import simplify
from qat.tflite.target import Fault


def avoid_faults(builder: Builder, of_releases: Sequence[Fault] = ()) -> dict[Node, list[Node]]:
    """Returns what stands for each node. No integer changes, so `eval()` has no need of it."""
    promised = (fault for runtime in builder.target.exact_on for fault in runtime.faults)
    faults = [f for f in (*promised, *builder.target.faster_forms, *of_releases) if f.rewrite]
    if not any(fault.strikes(node) for node in builder.graph.walk() for fault in faults):
        return {}
    replacements = _rewrite(builder, builder.graph, faults)
    simplify(builder.graph)
    return replacements


def _rewrite(builder: Builder, graph: Graph, faults: Sequence[Fault]) -> dict[Node, list[Node]]:
    ends, replacements = set(graph.outputs.values()), {}
    for node in graph.nodes:
        replacements[node] = _in_place_of(builder, node, faults)
        last = replacements[node][-1]
        if isinstance(last.operator, Reshape) and last is not node and last.output not in ends:
            _pass_name_on(builder, last, node)
    graph.nodes = [new for nodes in replacements.values() for new in nodes]
    return replacements


def _pass_name_on(builder: Builder, reshape: Node, replaced: Node) -> None:
    """The layer's name goes to what computes it, since the RESHAPE may be merged away."""
    if (source := reshape.inputs[0]) not in replaced.inputs:
        source.name = replaced.output.name
        reshape.output.name = builder.unique(f"{source.name}/reshape")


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
