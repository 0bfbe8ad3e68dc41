"""A product with a number passes its operand's integers on, if its reader can take the number in.

It stays a call site, and `forward` gets its true values.
"""

import inspect
from dataclasses import replace

from qat.core.inserted import DEFERRED
from qat.core.op import OPS, FusedOpSpec
from qat.graph.plan import Context, Plan, PlanNode


def defer_gains(plan: Plan, context: Context) -> Plan:
    nodes, readers = list(plan.nodes), plan.readers()
    for node in plan.nodes:
        if not (node.spec and _is_gain(node, plan) and len(readers[node.index]) == 1):
            continue
        reader = plan.nodes[readers[node.index][0]]
        if not (reader.spec and _is_alike(reader, node) and _is_beside(reader, node, context)):
            continue
        for spec in filter(None, [op.merged(node.spec, reader.spec, 1) for op in OPS.values()]):
            passing = FusedOpSpec(DEFERRED, 0, node.spec.target, bits=node.spec.bits)
            nodes[node.index] = replace(
                node, spec=passing, is_deferred=True, affine_from=node.inputs[0]
            )
            nodes[reader.index] = replace(reader, spec=spec)
    return plan.with_nodes(nodes)


def _is_gain(node: PlanNode, plan: Plan) -> bool:
    assert node.spec is not None
    if len(node.inputs) != 1 or node.inputs[0] is None or node.given_range:
        return False
    source, role = plan.nodes[node.inputs[0]], node.spec.op.affine_role(node.spec.settings, 0)
    is_plain = len(node.traced) == 1 and node.index not in plan.ends and not source.is_deferred
    return role == "gain" and is_plain and _is_alike(source, node)


def _is_alike(first: PlanNode, second: PlanNode) -> bool:
    """Whether both compute data in the usual way, and put it out in one integer type."""
    widths = {
        node.spec.op.output_bits(node.spec)
        if node.spec and node.spec.quantized and not (node.is_integer or node.spec.form)
        else None
        for node in (first, second)
    }
    return len(widths) == 1 and None not in widths


def _is_beside(reader: PlanNode, gain: PlanNode, context: Context) -> bool:
    """A signature may be any module or method, and none can start or end between the two."""
    first, second = gain.traced[0], reader.traced[0]
    unshared = {code for code, _ in first.stack} ^ {code for code, _ in second.stack}
    kinds = {type(module) for module in context.modules.values()}
    return first.path == second.path and all(unshared.isdisjoint(_methods(k)) for k in kinds)


def _methods(kind: type) -> set[int]:
    """As a trace's stack names them."""
    members = (inspect.unwrap(each) for _, each in inspect.getmembers(kind, inspect.isfunction))
    return {id(each.__code__) for each in members if inspect.isfunction(each)}
