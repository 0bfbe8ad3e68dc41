"""An op and its only reader become one, if the reader's other operand is a count.

Unlike a fusion, this happens at the second call, since the first cannot know the count. The first
stays a call site that passes its operand's integers on.
"""

import math
from dataclasses import replace

from qat.core.inserted import DEFERRED
from qat.core.op import OPS
from qat.graph.plan import Context, Plan, PlanNode


def merge_with_counts(plan: Plan, _: Context) -> Plan:
    nodes, readers = list(plan.nodes), plan.readers()
    for node in plan.nodes:
        sources = [plan.nodes[index] for index in node.inputs if index is not None]
        if len(node.inputs) != 2 or len(sources) != 2 or not sources[1].traced[0].is_count:
            continue
        first = sources[0]
        if len(readers[first.index]) > 1 or first.index in plan.ends or not _fit(first, node):
            continue
        assert first.spec is not None
        assert node.spec is not None
        terms = math.prod(first.traced[0].operand_shapes[0]) // max(math.prod(first.shape), 1)
        for spec in filter(None, [op.merged(first.spec, node.spec, terms) for op in OPS.values()]):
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
