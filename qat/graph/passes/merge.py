"""An op and its only reader become one, if the reader's other operand is a count.

Unlike a fusion, this happens at the second call, since the first cannot know the count. The first
stays a call site that passes its operand's integers on.
"""

from dataclasses import replace

from qat.core.op import DEFERRED, OPS
from qat.graph.mask_functions import CASTS, MOVES, plain_name
from qat.graph.plan import Context, Plan, PlanNode
from qat.graph.trace import TraceNode

_KEEPS_COUNT = {*CASTS, *MOVES, "sum", "add", "sub", "maximum", "max", "clamp", "clamp_min"}


def merge_with_counts(plan: Plan, _: Context) -> Plan:
    nodes, readers = list(plan.nodes), plan.readers()
    for node in plan.nodes:
        sources = [plan.nodes[index] for index in node.inputs if index is not None]
        if len(node.inputs) != 2 or len(sources) != 2 or not _is_count(sources[1].traced[0]):
            continue
        first = sources[0]
        if len(readers[first.index]) > 1 or first.index in plan.ends or not _fit(first, node):
            continue
        assert first.spec is not None
        assert node.spec is not None
        for spec in filter(None, [op.merged(first.spec, node.spec) for op in OPS.values()]):
            passing = first.spec._replace(op=DEFERRED, settings=None)
            nodes[first.index] = replace(first, spec=passing, is_merged=True)
            nodes[node.index] = replace(node, spec=spec, merges=first.traced[0].position)
    return plan.with_nodes(nodes)


def _fit(first: PlanNode, second: PlanNode) -> bool:
    calls = first.traced[0], second.traced[0]
    has_one_shape = first.shape == calls[1].operand_shapes[0] == second.shape
    return (
        first.is_quantized
        and second.is_quantized
        and has_one_shape
        and calls[0].path == calls[1].path
    )


def _is_count(node: TraceNode) -> bool:
    """Whether it is a whole number, but for a small term or a floor that keeps it from zero."""
    if not node.is_integer:
        return False
    if not node.dtype.is_floating_point:
        return True
    return plain_name(node.name) in _KEEPS_COUNT and all(map(_is_count, node.sources))
