"""What the reports say of the ops that XNNPACK leaves: their layers, and what would help."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from qat.config import Rule, assign_rules
from qat.deploy.delegation import Part, find_parts
from qat.deploy.inspecting import printable, shortened
from qat.errors import QatError, some_of
from qat.graph.naming import part_name
from qat.graph.passes.tuned import WIDE
from qat.graph.plan import Plan, PlanNode
from qat.model.prepared import Prepared
from qat.targets import DEFAULT_INTERPRETER, TARGETS
from qat.tflite import ops
from qat.tflite.agreement.whole_sums import FEWEST_FLOAT_WEIGHTS
from qat.tflite.graph import Graph, Tensor
from qat.tflite.isolated import RuntimeFailure
from qat.tflite.reader import StoredModel, StoredOperator

# The layers that the default interpreter's own target writes in other ops, and those of them in
# which `allow_float` then changes the ops on plain whole numbers.
REWRITTEN = "hardswish", "layer_norm", "rms_norm", "matmul", "softmax"
WITH_WHOLE_NUMBERS = "layer_norm", "rms_norm", "softmax"
_TIMEOUT = 300  # for loading a file, in seconds


class _Left(NamedTuple):
    operator: StoredOperator
    name: str  # of its result
    layer: PlanNode | None


def describe_left_ops(
    model: StoredModel, prepared: Prepared, plan: Plan, written: Sequence[Graph] = ()
) -> tuple[str, ...]:
    """A headline, and a line for each cause. Nothing for a file that is for microcontrollers.

    `written` has the graphs of the file's signatures, for the names that it may not hold.
    """
    target = TARGETS.get(str(model.metadata.get("target")))
    if target and target.is_embedded:
        return ()
    try:
        parts = find_parts(model, _TIMEOUT)
    except RuntimeFailure as error:
        return (unknown_share(error),)
    names, layers = _names(written), _layers_by_name(plan)
    left = []
    for part in (each for each in parts if not each.is_delegated):
        for position, operator in zip(part.positions, part.operators(model), strict=True):
            own = operator.outputs[0].name if operator.outputs else ""
            name = names.get((part.subgraph, position), own)
            left.append(_Left(operator, name, _layer_of(name, layers)))
    rules = assign_rules(prepared.config, prepared.modules)
    causes: dict[str, list[_Left]] = defaultdict(list)
    advised = [(each, _advice(each, prepared, rules)) for each in _with_neighbours_layers(left)]
    by_layer = {each.layer.index: advice for each, advice in advised if each.layer and advice}
    for each, advice in advised:  # a layer's moves and counters go with its arithmetic
        causes[advice or by_layer.get(each.layer.index if each.layer else -1, "")].append(each)
    ordered = sorted(causes, key=lambda advice: (not advice, -len(causes[advice])))
    return headline(parts), *(_line(causes[advice], advice) for advice in ordered)


def unknown_share(error: QatError) -> str:
    return printable(f"XNNPACK's share of the ops is unknown: {error}")


def headline(parts: Sequence[Part]) -> str:
    taken = [len(part.positions) for part in parts if part.is_delegated]
    total = sum(len(part.positions) for part in parts)
    pieces = f", in {len(taken)} parts" if taken[1:] else ""
    if sum(taken) == total:
        return f"XNNPACK runs every op{pieces}"
    return (
        f"XNNPACK runs {sum(taken)} of {total} ops{pieces}, and leaves {total - sum(taken)} to "
        "LiteRT's own kernels"
    )


def count_codes(operators: Iterable[StoredOperator]) -> str:
    """Such as `9 MUL, 4 ADD, 2 MEAN and 5 others`."""
    counts = Counter(operator.code for operator in operators)
    shown = counts.most_common(4 if len(counts) == 4 else 3)
    text = ", ".join(f"{count} {shortened(code)}" for code, count in shown)
    others = counts.total() - sum(count for _, count in shown)
    return f"{text} and {others} others" if others else text


def _line(found: Sequence[_Left], advice: str) -> str:
    names = [each.layer.name if each.layer else each.name.partition("/")[0] for each in found]
    quoted = [repr(shortened(name)) for name in names if name]
    place = f" in {some_of(quoted, 'layer')}" if quoted else ""
    ops = count_codes(each.operator for each in found)
    return printable(f"{ops}{place}: {advice or 'it does not take these'}")


def _advice(left: _Left, prepared: Prepared, rules: Mapping[str, Rule]) -> str:
    layer, config = left.layer, prepared.config
    if layer is None or layer.spec is None or not layer.spec.quantized:
        return ""
    spec, rule = layer.spec, rules.get(layer.traced[0].path)
    if _has_float32_form(left.operator) and not (
        config.allow_float and prepared.target is DEFAULT_INTERPRETER
    ):
        return (
            f'it takes no int16. With target="{DEFAULT_INTERPRETER.name}" and allow_float=True '
            "these are float32, and still exact"
        )
    if left.operator.code == ops.SequenceLstm.code and not spec.settings.cell.layer_norm:
        return (
            f'on x86-64, target="{DEFAULT_INTERPRETER.name}" with recurrent_lowering="loop" and '
            "allow_float=True is faster for all but small layers"
        )
    if spec.bits == 16 and spec.op.activation_bits != (16,):
        if rule and rule.activations == "int16":
            return 'it takes no int16. Use activations="int8" in the Rule that asks for it'
        if config.activations == "int16" and not (rule and rule.activations):
            return 'it takes no int16. Use activations="int8", and a Rule for what needs int16'
        if prepared.tuned.get(part_name(layer.range_names[0], WIDE)):
            return 'it takes no int16, which tune chose. A Rule with activations="int8" undoes it'
    if spec.bits == 8 and any(tensor.dtype == "int4" for tensor in left.operator.inputs):
        return 'it declines these int4 weights. Use weights="int8"'
    if prepared.target is not DEFAULT_INTERPRETER and spec.op.name in REWRITTEN:
        return f'target="{DEFAULT_INTERPRETER.name}" writes these layers in faster ops'
    is_plain = any(t.dtype == "int32" and not t.quantization for t in left.operator.outputs)
    if is_plain and spec.op.name in WITH_WHOLE_NUMBERS and not config.allow_float:
        return "it takes no int32. With allow_float=True they are float32, and still exact"
    if any(tensor.dtype == "int16" for tensor in (*left.operator.inputs, *left.operator.outputs)):
        return "it takes no int16, which these need for their precision"
    return ""


def _has_float32_form(operator: StoredOperator) -> bool:
    if operator.code not in (ops.Conv2d.code, ops.FullyConnected.code):
        return False
    x, weights = operator.inputs[:2]
    is_dense = weights.size == weights.shape[0] * x.shape[-1] >= FEWEST_FLOAT_WEIGHTS
    return is_dense and (x.dtype, weights.dtype) == ("int16", "int8")


def _names(written: Sequence[Graph]) -> dict[tuple[int, int], str]:
    """By subgraph and position. A file has the graphs that others call after the signatures'."""
    called = [inner for each in written for node in each.walk() for inner in node.subgraphs]
    return {
        (number, position): node.output.name
        for number, graph in enumerate([*written, *called])
        for position, node in enumerate(graph.nodes)
        if node.outputs
    }


def _layers_by_name(plan: Plan) -> dict[str, PlanNode | None]:
    """None for an input, a move or a change of type. Of layers with one name, the widest."""
    layers: dict[str, PlanNode | None] = dict.fromkeys(node.name for node in plan.nodes)
    own = [node for node in plan.nodes if node.traced and node.spec and not node.moves_input]
    widths = {node.index: node.spec.bits for node in own if node.spec}
    return layers | {node.name: node for node in sorted(own, key=lambda node: widths[node.index])}


def _layer_of(name: str, layers: Mapping[str, PlanNode | None]) -> PlanNode | None:
    """A tensor is named after its layer, with words after slashes and numbers that set it apart."""
    while name not in layers:
        if not (found := re.fullmatch(r"(.*)(_\d+|/[^/]*)", name, re.DOTALL)):
            return None
        name = found[1]
    return layers[name]


def _with_neighbours_layers(left: Sequence[_Left]) -> list[_Left]:
    """An op of no layer, such as a change to int16, counts with the layer that needs that type."""
    layers: dict[Tensor, PlanNode] = {}
    found = list(left)
    for i in *range(len(found)), *reversed(range(len(found))):
        operator = found[i].operator
        wide = [t for t in (*operator.inputs, *operator.outputs) if t.dtype == "int16"]
        if layer := found[i].layer or next((layers[t] for t in wide if t in layers), None):
            found[i] = found[i]._replace(layer=layer)
            layers.update(dict.fromkeys(wide, layer))
    return found
