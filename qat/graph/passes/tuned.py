"""Applies what `tune` has chosen: wider types for some ops, and gains around some int8 layers."""

import contextlib
from dataclasses import replace

from qat.config import with_rule
from qat.core.op import UnsupportedOp
from qat.core.support import make_spec
from qat.graph.naming import part_name
from qat.graph.plan import Context, Plan, PlanNode

WIDE, INPUT_GAINS, OUTPUT_GAINS = "int16", "input gains", "output gains"
INT8_WEIGHTS = "int8 weights"


def apply_tuning(plan: Plan, context: Context) -> Plan:
    return plan.with_nodes(_tuned(node, context) for node in plan.nodes) if context.tuned else plan


def _tuned(node: PlanNode, context: Context) -> PlanNode:
    spec, rule = node.spec, context.rules.get(node.traced[0].path)
    if spec is None or not spec.quantized:
        return node
    config = with_rule(context.config, rule)
    has_int8_weights, wide, *gains = (
        context.tuned.get(part_name(node.range_names[0], kind), ())
        for kind in (INT8_WEIGHTS, WIDE, INPUT_GAINS, OUTPUT_GAINS)
    )
    if has_int8_weights:
        spec = make_spec(spec.op, spec.settings, replace(config, weights="int8"), True)
    if spec.bits != 8 or (rule and rule.activations):
        return replace(node, spec=spec)
    if any(gains):
        spec = spec.op.equalized(spec, *gains) or spec
    elif wide:
        with contextlib.suppress(UnsupportedOp):  # on another target than it was tuned for
            spec = make_spec(spec.op, spec.settings, replace(config, activations="int16"), True)
    return replace(node, spec=spec)
