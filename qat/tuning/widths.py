"""From the tensors that their type serves worst to the choices that keep them in a wider one."""

from collections.abc import Collection

from torch import Tensor

from qat.core.op import GAIN_LEVELS, ScaleRule
from qat.graph.naming import part_name
from qat.graph.passes.tuned import INPUT_GAINS, INT8_WEIGHTS, OUTPUT_GAINS, WIDE
from qat.graph.plan import Plan, PlanNode, Tuned
from qat.tuning.balancing import loudness, sizes_to_move
from qat.tuning.sensitivity import Survey

_LEAST_LEVEL = 16
_MOST_KEPT_WEIGHTS = 1 / 12  # of the int4 weights, the share that may be int8 instead
_COMPENSATED_SHARE = 0.25  # about what is left of a layer's noise once its errors cancel


def with_int8_weights(names: Collection[str]) -> Tuned:
    return {part_name(name, INT8_WEIGHTS): (1,) for name in names}


def worth_int8(survey: Survey, names: Collection[str]) -> list[str]:
    """Of these layers, a few small ones whose int4 weights cause far more than their share."""
    counts, noise = survey.weight_counts, survey.weight_noise
    usual, kept = noise.total() / max(1, sum(counts.values())), []
    room = _MOST_KEPT_WEIGHTS * sum(counts.values())
    # With fewer examples than inputs, as a classifier has, errors cancel only on those examples.
    starved = {n for n, x in survey.layers.items() if x.inputs.count < x.weight[0].numel()}
    for name in sorted(names, key=lambda n: (n not in starved, -noise[n] / counts[n])):
        least = 2 * usual * counts[name] * (_COMPENSATED_SHARE if name in starved else 1)
        if counts[name] <= room and noise[name] > least:
            kept.append(name)
            room -= counts[name]
    return kept


def can_equalize(node: PlanNode) -> bool:
    """A layer with a batch norm stays as it is, since gains would keep that from being folded."""
    spec = node.spec
    if spec is None or not spec.quantized or spec.norm_eps is not None:
        return False
    return spec.bits == 8 and spec.op.equalized(spec, (), ()) is not None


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
    if name in survey.layers and can_equalize(node):
        chosen[part_name(name, OUTPUT_GAINS)] = _levels(loudness(survey.layers[name].outputs))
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
        elif (name := node.range_names[0]) in survey.layers and can_equalize(node):
            if (key := part_name(name, INPUT_GAINS)) not in chosen:
                sizes = sizes_to_move([survey.layers[name]])
                chosen[key] = () if sizes is None else _levels(1 / sizes)
        elif not node.spec.op.has_weight_matrix and _widen(survey, node, chosen):
            pending += readers[index] if node.spec.op.rule is ScaleRule.SAME else []


def _levels(gains: Tensor) -> tuple[int, ...]:
    """With five significant bits, so that a checkpoint that is cast to 16 bits keeps them."""
    mantissas, exponents = (
        (gains.cpu() * (GAIN_LEVELS / gains.max().cpu())).clamp(min=_LEAST_LEVEL).frexp()
    )
    return tuple(((mantissas * 32).round() / 32).ldexp(exponents).int().tolist())
