"""Marks the int8 tensors that may become int16 in a call; see `core/widening.py`."""

from collections import defaultdict
from dataclasses import replace

from qat.config import with_rule
from qat.core.inserted import REQUANTIZE
from qat.core.op import ScaleRule, UnsupportedOp
from qat.core.support import make_spec
from qat.graph.passes.share import share_qparams
from qat.graph.plan import Context, Plan, PlanNode
from qat.quantizers.observer import OBSERVERS
from qat.quantizers.ties import Tie


def allow_widening(plan: Plan, context: Context) -> Plan:
    """Small values that some op computes with, and joins that are only returned.

    Every reader must be able to take either type.
    """
    nodes, readers = list(plan.nodes), plan.readers()
    if not any(_joins_unlike(plan, n) or (n.op and n.op.has_small_values) for n in nodes):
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

    widening, final = set[int | None](), set[int | None]()
    for node in plan.nodes:
        if not (node.traced and node.spec and node.spec.quantized):
            continue
        op, index = node.spec.op, node.index
        operands = tuple(i for i, source in enumerate(node.inputs) if source in widening)
        if is_used[index]:
            has_cause = op.has_small_values or (bool(operands) and op.is_elementwise)
        else:
            has_cause = _joins_unlike(plan, node)
        may_widen = has_cause and node.bits == 8 and is_free[index]
        if (may_widen and not is_used[index]) or not final.isdisjoint(node.inputs):
            final.add(index)
        may_widen |= bool(operands) and _keeps_scale(node)
        widening.update([index] if may_widen else [])
        spec = node.spec._replace(may_widen=may_widen, widened_operands=operands)
        nodes[index] = replace(node, spec=spec)
    # Scales that are learned are stored by the ranges that share them, so those stay together.
    is_parted = final and not OBSERVERS[context.config.range_estimator].learns_scales
    plan = plan.with_nodes(nodes)
    return _tie_parts(plan, final, context) if is_parted else plan


def _joins_unlike(plan: Plan, node: PlanNode) -> bool:
    """Whether it joins tensors that may be unlike, as the turns of a loop are not."""
    if not (node.op and node.op.only_copies and len(node.inputs) > 1) or node.moves_input:
        return False
    parts = [plan.nodes[index] for index in node.inputs if index is not None]
    parts = [part for part in parts if part.traced]
    code = {(part.traced[-1].stack, part.range_names[-1].partition(" #")[0]) for part in parts}
    return len(code) == len(parts)


def _tie_parts(plan: Plan, final: set[int | None], context: Context) -> Plan:
    """The parts of final joins have the same qparams only while their ranges are alike."""
    parted = [n for n in plan.nodes if n.index in final and n.shares_with and not n.tie]
    nodes = list(plan.nodes)
    for node in parted:
        nodes[node.index] = replace(node, shares_with=())
    nodes = list(share_qparams(plan.with_nodes(nodes), context).nodes)
    for node in parted:
        covered = {name for i in (node.index, *node.shares_with) for name in nodes[i].ranges}
        nodes[node.index] = replace(node, ranges=tuple(sorted(covered)))
    groups: dict[tuple[str, ...], set[tuple[str, ...]]] = defaultdict(set)
    for before, after in zip(plan.nodes, nodes, strict=True):
        groups[before.ranges].add(after.ranges)
    ties = {whole: Tie(tuple(sorted(parts))) for whole, parts in groups.items() if len(parts) > 1}
    return plan.with_nodes(
        replace(after, tie=ties.get(before.ranges, before.tie))
        for before, after in zip(plan.nodes, nodes, strict=True)
    )


def _keeps_scale(node: PlanNode) -> bool:
    return node.is_quantized and node.op is not None and node.op.rule is ScaleRule.SAME


def _takes_int16(node: PlanNode, context: Context) -> bool:
    if node.spec is None or not node.spec.quantized or node.op is REQUANTIZE:
        return True
    if not node.spec.op.takes_widened:
        return False
    rule = context.rules.get(node.traced[0].path)
    config = replace(with_rule(context.config, rule), activations="int16")
    try:
        make_spec(node.spec.op, node.spec.settings, config, True)
    except UnsupportedOp:
        return False
    return True
