"""Which layers lose the signal on real rows, and how far the outputs are from float."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from qat.checks.distance import OutputNoise, float_results
from qat.checks.findings import Finding, crowded_inputs, explained, grouped
from qat.checks.isolation import isolated
from qat.checks.judging import Evidence, JudgingMode, NarrowWeightsMode, has_narrow_weights
from qat.checks.layers import LayerNames
from qat.checks.rows import copied, rows_to_check
from qat.errors import QatWarning
from qat.execute.interpreter import Interpreter
from qat.execute.mode import Mode
from qat.graph.plan import Plan
from qat.intercept.forward import Arguments
from qat.intercept.pytrees import plain_tensors
from qat.model.prepared import Prepared

# In dB. A layer is reported if it is below the first figure and the worst output below the second,
# so one whose loss does no harm is not. A healthy int8 layer has 30 to 40.
_LIMITS = (20, 20), (23, 18), (10, 30)
_FEW_VALUES = 32  # these may all be near zero by chance


class SignalCheck(NamedTuple):
    rows: list[Arguments]  # those that were used
    snr_db: float | None  # of the worst output
    warnings: list[str]
    weakest: str | None  # the layer, with its figure, if noise has only added up to too much


def check_signal(prepared: Prepared, calls: Sequence[Arguments], plan: Plan | None) -> SignalCheck:
    """`plan` is also checked for the faults that show without data."""
    with isolated(prepared), prepared.as_in_a_file(), warnings.catch_warnings():
        warnings.simplefilter("ignore", QatWarning)
        rows, names = list(rows_to_check(prepared, calls)), LayerNames()
        plans, to_float, to_standard = [], OutputNoise(), OutputNoise()
        for call in rows:
            (own, exact), real = _evaluated(prepared, call), float_results(prepared, call)
            plans.append(own)
            to_float.add(real, exact)
            if any(map(has_narrow_weights, own.nodes)):
                real = _run(prepared, NarrowWeightsMode(prepared, own), call)
            to_standard.add(real, exact)

        findings: list[Finding] = []
        worst, weakest = -math.inf if to_standard.snr_db is None else to_standard.snr_db, None
        limit = max((layer for layer, output in _LIMITS if worst < output), default=0)
        for each in {id(each): each for each in (*plans, plan) if each}.values():
            findings += crowded_inputs(prepared, each, names.of(each), is_healthy=not limit)
        if limit:
            layers = _judged(prepared, rows, plans, names)
            crowded = {finding.layer for finding in findings}
            weak = [e for n, e in layers.items() if e.total.snr_db < limit and n not in crowded]
            findings += [explained(prepared, e) for e in weak if not _is_caused_by(weak, e)]
            if layers and not findings and -math.inf < worst < _LIMITS[0][1]:
                name = min(layers, key=lambda name: layers[name].total.snr_db)
                weakest = f"{name}, at {layers[name].total.snr_db:.1f} dB"
    return SignalCheck(rows, to_float.snr_db, grouped(findings), weakest)


def _judged(
    prepared: Prepared, rows: list[Arguments], plans: list[Plan], names: LayerNames
) -> dict[str, Evidence]:
    layers: dict[str, Evidence] = {}
    for call, plan in zip(rows, plans, strict=True):
        own = names.of(plan)
        evidence = {
            node.index: layers.setdefault(own[node.index], Evidence(node, plan, own))
            for node in plan.nodes
        }
        _run(prepared, JudgingMode(prepared, plan, evidence), call)
    return {name: evidence for name, evidence in layers.items() if _is_telling(evidence)}


def _is_telling(evidence: Evidence) -> bool:
    """An error within a step says nothing if there are few values, or no signal."""
    total = evidence.total
    is_rounding = total.noise <= total.elements * evidence.scale**2
    return not is_rounding or (total.elements >= _FEW_VALUES and total.signal > 0)


def _is_caused_by(weak: list[Evidence], evidence: Evidence) -> bool:
    """Whether it only reads a weak layer, or has values that an earlier one's clipping shrinks."""
    others = [each for each in weak if each.plan is evidence.plan]
    if any(each.holds_mask and each.node.index in evidence.node.inputs for each in others):
        return True
    if evidence.is_clipped or evidence.saturation:
        return False
    if evidence.is_from_inputs and any(each.node.index in evidence.node.inputs for each in others):
        return True
    affected = {each.node.index for each in others if each.is_clipped}
    for node in evidence.plan.nodes:
        if affected.intersection(node.inputs):
            affected.add(node.index)
    return evidence.node.index in affected


def _evaluated(prepared: Prepared, call: Arguments) -> tuple[Plan, dict[str, Tensor]]:
    """The results of `eval()`, and its plan, which is a new one if the model has been edited."""
    with isolated(prepared):
        arguments = copied(prepared, call)
        results = plain_tensors(prepared.root(*arguments.args, **arguments.kwargs))
        plan = prepared.plan_for(call).plan
    return plan, {name: results[name] for name in plan.outputs}


def _run(prepared: Prepared, mode: Mode, call: Arguments) -> dict[str, Tensor]:
    with isolated(prepared):
        return plain_tensors(Interpreter(mode, prepared.root).run(copied(prepared, call)))
