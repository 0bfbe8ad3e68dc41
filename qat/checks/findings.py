"""Why a layer loses the signal, and what can be done about it with no edit to the model."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from qat.checks.judging import Evidence
from qat.core.op import UnsupportedOp
from qat.core.support import make_spec
from qat.core.widening import SUBDIVISIONS
from qat.graph.plan import Plan, PlanNode
from qat.model.prepared import Prepared

_FEWEST_LEVELS = 16
_MOST_OUTLIERS = 0.05  # of a layer's values. If more are clipped, the range is out of date.
_FAR_WIDER = 4
_MOST_NAMED = 3
_CALIBRATE = "Call qat.calibrate on real batches."
_TOO_FEW_LEVELS = "too few levels"


class Finding(NamedTuple):
    layer: str
    cause: str
    text: str
    remedy: str


def grouped(findings: Iterable[Finding]) -> list[str]:
    """One message for each cause, on the first layer that has it."""
    by_cause: dict[str, dict[str, Finding]] = defaultdict(dict)
    for finding in findings:
        by_cause[finding.cause].setdefault(finding.layer, finding)
    messages = []
    for first, *others in (layers.values() for layers in by_cause.values()):
        message = f"{first.layer} loses the signal ({first.cause}): {first.text}. {first.remedy}"
        if first.cause == _TOO_FEW_LEVELS and others[_MOST_NAMED:]:  # too many for a rule each
            message += " Or call qat.tune, which chooses such types for all layers at once."
        if others:
            names = ", ".join(other.layer for other in others[:_MOST_NAMED])
            more = ", ..." if others[_MOST_NAMED:] else "."
            message += f" The same holds for {len(others)} more: {names}{more}"
        messages.append(message)
    return messages


def explained(prepared: Prepared, evidence: Evidence) -> Finding:
    node, total = evidence.node, evidence.total
    cause, text, remedy = _cause(prepared, evidence)
    figure = f"its result is {max(total.snr_db, 0):.1f} dB from float"
    return Finding(evidence.names[node.index], cause, f"{figure}, as {text}", remedy)


def _cause(prepared: Prepared, evidence: Evidence) -> tuple[str, str, str]:
    node, nodes = evidence.node, evidence.plan.nodes
    values = f"its values span {evidence.least:.3g} to {evidence.greatest:.3g}"
    spans = f"{values} and its range {evidence.ends[0]:.3g} to {evidence.ends[1]:.3g}"
    if state := evidence.saturation:
        text = f"its {state.name} reaches {state.max_abs:.3g} and is held at {state.limit:.3g}"
        inner = nodes[state.node]
        if not inner.fixed and _span(prepared, evidence.plan, inner) < state.limit:
            return "stale range", text, _CALIBRATE
        return f"saturated {state.name}", text, _in_float(node)

    if evidence.holds_mask:
        text = f"{values}, and no range holds both a mask and the values beside it"
        return "mask as data", text, f"Only a softmax takes masked scores. {_in_float(node)}"

    if evidence.is_clipped:
        share = evidence.clipped / evidence.total.elements
        if node.given_range:
            return "clipping", f"{spans}, which the Config fixes", "Give it a wider range."
        if node.fixed:
            return "clipping", f"{spans}, which the kernel fixes", _in_float(node)
        if share > _MOST_OUTLIERS:
            return "stale range", spans, _CALIBRATE
        remedy = "Prepare with Config(range_estimator='minmax'), and call qat.calibrate."
        return "clipping", f"{spans}, which cuts off {share:.2%} of them", remedy

    if evidence.is_from_inputs:
        sources = [nodes[index] for index in node.inputs if index is not None]
        names = " and ".join(dict.fromkeys(evidence.names[source.index] for source in sources))
        text = f"it needs finer steps than it gets from {names or 'its constants'}"
        if node.op and node.op.has_weights:
            text += ", or has in its weights"
        return _TOO_FEW_LEVELS, text, _wider(prepared, node, *sources)

    used = max(evidence.greatest, 0) - min(evidence.least, 0)
    own, whole = _span(prepared, evidence.plan, node), evidence.ends[1] - evidence.ends[0]
    if len(node.ranges) > 1 and whole > _FAR_WIDER * own:
        return "shared scale", f"{spans}, which other tensors widen", _wider(prepared, node)
    if not node.fixed and own > _FAR_WIDER * used:
        remedy = f"{_CALIBRATE} If outliers widen it, use Config(range_estimator='percentile')."
        return "stale range", spans, remedy
    text = f"{values}, and most are small beside its step of {evidence.scale:.3g}"
    return _TOO_FEW_LEVELS, text, _wider(prepared, node)


def crowded_inputs(
    prepared: Prepared, plan: Plan, names: dict[int, str], is_healthy: bool
) -> Iterator[Finding]:
    """Inputs of a concatenation that its one scale leaves few levels. It needs no data.

    Healthy outputs prove that harmless, unless the quiet part is still apart in one of them.
    """
    joins = [n for n in plan.nodes if n.op and n.op.only_copies and len(n.inputs) > 1]
    if is_healthy:
        unmixed = _after_the_last_weights(plan)
        joins = [node for node in joins if node.index in unmixed]
    qparams = prepared.observer.calculate_qparams(plan.nodes) if joins else []
    for node in joins:
        row, may_widen = qparams[node.index], bool(node.spec and node.spec.may_widen)
        scale = 0.0 if row is None else float(row[0]) / (SUBDIVISIONS if may_widen else 1)
        for source in (plan.nodes[index] for index in node.inputs if index is not None):
            span = _span(prepared, plan, source)
            if scale > 0 and 0 < span / scale < _FEWEST_LEVELS:
                text = (
                    f"{names[node.index]} has one scale for all its inputs, which leaves it only "
                    f"{math.ceil(span / scale) + 1} levels"
                )
                remedy = _in_float(node) if may_widen else _wider(prepared, node, source)
                yield Finding(names[source.index], "shared scale", text, remedy)


def _after_the_last_weights(plan: Plan) -> set[int]:
    """The nodes that reach an output through no layer with weights."""
    found = set(plan.ends)
    for node in reversed(plan.nodes):
        if node.index in found and not (node.op and node.op.has_weights):
            found.update(index for index in node.inputs if index is not None)
    return found


def _span(prepared: Prepared, plan: Plan, node: PlanNode) -> float:
    """The width of the node's own range, whatever it shares a scale with."""
    if node.fixed:
        return node.fixed.scale * (2**node.fixed.bits - 1)
    if node.observes:
        least, greatest, _ = prepared.observer.table[prepared.observer.rows[node.observes]].tolist()
        return max(greatest, 0) - min(least, 0)
    sources = (plan.nodes[index] for index in node.inputs if index is not None)
    return max((_span(prepared, plan, source) for source in sources), default=0)


def _wider(prepared: Prepared, node: PlanNode, *sources: PlanNode) -> str:
    """int16 where it exists and is not used yet, or else float."""
    nodes = node, *sources
    if any(each.has_kind and each.bits == 8 for each in nodes):
        with contextlib.suppress(UnsupportedOp):
            for spec in (each.spec for each in nodes if each.spec):
                make_spec(
                    spec.op, spec.settings, replace(prepared.config, activations="int16"), True
                )
            paths = list(dict.fromkeys(map(_path, nodes)))
            if not all(paths):
                return "Prepare with Config(activations='int16')."
            rules = ", ".join(f"Rule({path!r}, activations='int16')" for path in paths)
            return f"Prepare with Config(rules=[{rules}])."
    return _in_float(*nodes)


def _in_float(*nodes: PlanNode) -> str:
    paths = list(dict.fromkeys(_path(node) for node in nodes if node.spec))
    if not (paths and all(paths)):
        return (
            "No integer type serves, and no rule selects a part of the model's own forward. "
            "Config(rules=[Rule('', quantize=False)]) keeps the whole model in float."
        )
    rules = ", ".join(f"Rule({path!r}, quantize=False)" for path in paths)
    return f"Keep it in float with Config(rules=[{rules}])."


def _path(node: PlanNode) -> str:
    return node.traced[0].path if node.traced else ""
