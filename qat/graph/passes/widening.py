"""Marks the int8 tensors that may become int16 in a call; see `core/widening.py`."""

from dataclasses import replace

from qat.core.op import REQUANTIZE, ScaleRule, UnsupportedOp
from qat.core.support import make_spec
from qat.graph.plan import Context, Plan, PlanNode


def allow_widening(plan: Plan, context: Context) -> Plan:
    """Only where every reader can take either type, and some reader computes with it."""
    nodes, readers = list(plan.nodes), plan.readers()
    if not any(node.op and node.op.has_small_values for node in nodes):
        return plan
    fed_back = {plan.outputs[name] for name in plan.feedback}
    is_free: dict[int, bool] = {}  # whether the result may have either type
    is_used: dict[int, bool] = {}
    for node in reversed([node for node in nodes if node.traced]):
        own = [nodes[index] for index in readers[node.index]]
        is_fixed = node.index in fed_back or node.state or node.given_range or node.is_integer
        is_free[node.index] = not is_fixed and all(
            _takes_int16(reader, context) and (not _keeps_scale(reader) or is_free[reader.index])
            for reader in own
        )
        is_used[node.index] = any(not _keeps_scale(each) or is_used[each.index] for each in own)

    widening = set[int | None]()
    for node in plan.nodes:
        if not (node.traced and node.spec and node.spec.quantized):
            continue
        op, index = node.spec.op, node.index
        operands = tuple(i for i, source in enumerate(node.inputs) if source in widening)
        has_cause = op.has_small_values or (bool(operands) and op.is_elementwise)
        may_widen = has_cause and node.bits == 8 and is_free[index] and is_used[index]
        may_widen |= bool(operands) and _keeps_scale(node)
        widening.update([index] if may_widen else [])
        spec = node.spec._replace(may_widen=may_widen, widened_operands=operands)
        nodes[index] = replace(node, spec=spec)
    return plan.with_nodes(nodes)


def _keeps_scale(node: PlanNode) -> bool:
    return node.is_quantized and node.op is not None and node.op.rule is ScaleRule.SAME


def _takes_int16(node: PlanNode, context: Context) -> bool:
    if node.spec is None or not node.spec.quantized or node.op is REQUANTIZE:
        return True
    if not node.spec.op.takes_widened:
        return False
    config = replace(context.config, activations="int16")
    try:
        make_spec(node.spec.op, node.spec.settings, config, True)
    except UnsupportedOp:
        return False
    return True
