"""From the tensors that int8 serves worst to the choices that keep them in int16."""

from collections.abc import Collection

import torch
from torch import Tensor

from qat.core.op import GAIN_LEVELS, ScaleRule
from qat.graph.naming import part_name
from qat.graph.passes.tuned import INPUT_GAINS, OUTPUT_GAINS, WIDE
from qat.graph.plan import Plan, PlanNode, Tuned
from qat.numerics.scales import INT8_STEPS, weight_limit
from qat.tuning.sensitivity import Channels, Survey, can_equalize

_POWERS = 0, 0.25, 0.5, 0.625, 0.75, 0.875, 1
# Quieter channels are left alike. Stretched to the full range, any of them might clip on new data.
_FLOOR = 1.5  # times the median channel's range
_LEAST_LEVEL = 16


def noisiest(survey: Survey, share_left: float) -> set[str]:
    """The fewest tensors without whose noise only that share of it remains."""
    left, names = survey.noise.total(), set()
    for name, noise in survey.noise.most_common():
        if left <= share_left * survey.noise.total() and share_left:
            break
        names.add(name)
        left -= noise
    return names


def choices_for(survey: Survey, names: Collection[str]) -> Tuned:
    chosen: dict[str, tuple[int, ...]] = {}
    for plan in survey.plans.values():
        readers = plan.readers()
        for node in plan.nodes:
            if node.traced and node.range_names[0] in names and _widen(survey, node, chosen):
                _follow(survey, plan, readers, node, chosen)
    return {key: values for key, values in chosen.items() if values}


def _widen(survey: Survey, node: PlanNode, chosen: dict[str, tuple[int, ...]]) -> bool:
    """Has the node put out int16, if it can. Layers with weights go on multiplying in int8."""
    name = node.range_names[0]
    if name in survey.outputs and can_equalize(node):
        chosen[part_name(name, OUTPUT_GAINS)] = _levels(_ranges(survey.outputs[name]))
        names = node.range_names[1:]  # what was fused into it
    elif node.op and (node.op.has_weight_matrix or 16 not in node.op.activation_bits):
        return False
    else:
        names = node.range_names
    chosen.update({part_name(each, WIDE): (1,) for each in names})
    return True


def _follow(
    survey: Survey,
    plan: Plan,
    readers: list[list[int]],
    start: PlanNode,
    chosen: dict[str, tuple[int, ...]],
) -> None:
    """Has all that read the tensor take it as int16, through any ops that keep its scale."""
    pending, seen = list(readers[start.index]), set()
    while pending:
        if (index := pending.pop()) in seen:
            continue
        seen.add(index)
        node = plan.nodes[index]
        if not (node.traced and node.spec):  # a change of type
            pending += readers[index]
        elif (name := node.range_names[0]) in survey.inputs and can_equalize(node):
            # Gains would take int4 weights off the levels that they have been rounded to.
            if node.spec.weight_bits == 8 and (key := part_name(name, INPUT_GAINS)) not in chosen:
                chosen[key] = _input_gains(survey.inputs[name], survey.weights[name])
        elif not node.spec.op.has_weight_matrix and _widen(survey, node, chosen):
            pending += readers[index] if node.spec.op.rule is ScaleRule.SAME else []


def _ranges(channels: Channels) -> Tensor:
    max_abs = channels.max_abs
    return max_abs.clamp(
        min=max(_FLOOR * float(max_abs.median()), float(max_abs.max()) / 1024, 1e-30)
    )


def _levels(gains: Tensor) -> tuple[int, ...]:
    """With five significant bits, so that a checkpoint that is cast to 16 bits keeps them."""
    mantissas, exponents = (
        (gains.cpu() * (GAIN_LEVELS / gains.max().cpu())).clamp(min=_LEAST_LEVEL).frexp()
    )
    return tuple(((mantissas * 32).round() / 32).ldexp(exponents).int().tolist())


def _input_gains(channels: Channels, weight: Tensor) -> tuple[int, ...]:
    """Moves as much of each channel's range into the weights as gives the least noise in all."""
    ranges, limit = _ranges(channels), weight_limit(8)
    groups = len(ranges) // weight.shape[1]
    taps = weight.float().reshape(groups, len(weight) // groups, weight.shape[1], -1)
    peaks, energy = taps.abs().amax(3), taps.square().sum((1, 3)).flatten()

    def noise(sizes: Tensor) -> float:
        ends = (
            (channels.greatest / sizes).max().clamp(min=0),
            (channels.least / sizes).min().clamp(max=0),
        )
        of_input = ((ends[0] - ends[1]) / INT8_STEPS).square() * (energy * sizes.square()).sum()
        steps = (peaks * sizes.view(groups, 1, -1)).amax(2) / limit
        power = (channels.power / sizes.square()).view(groups, -1).sum(1) * taps.shape[3]
        return float(of_input + (steps.square().sum(1) * power).sum())

    power = min(_POWERS, key=lambda power: noise(ranges**power))
    return _levels(torch.pow(ranges, -power)) if power else ()
