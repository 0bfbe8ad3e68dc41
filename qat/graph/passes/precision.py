"""Each op's types, and which ops run in float."""

from dataclasses import replace

from qat.config import with_rule
from qat.core.op import FusedOpSpec, Movement, UnsupportedOp
from qat.core.plain import PLAIN
from qat.core.support import make_spec
from qat.graph.plan import Context, Plan, PlanNode
from qat.graph.trace import Problem
from qat.targets import TARGETS

_IN_FLOAT = "Config(allow_float=True) runs what has no integer kernel in float."
_OTHER_TYPES = "Change the layer, the target, Config.recurrent_lowering, or the types by a Rule."
_FEWER_AXES = "Merge some axes with a reshape first."


def assign_precision(plan: Plan, context: Context) -> Plan:
    return plan.with_nodes(_with_spec(node, context) for node in plan.nodes)


def _with_spec(node: PlanNode, context: Context) -> PlanNode:
    (traced,) = node.traced
    if traced.is_plain:
        return replace(node, spec=FusedOpSpec(PLAIN, None, TARGETS[context.config.target]))
    if traced.op is None:
        return node
    op, settings = traced.masking[:2] if traced.masking else (traced.op, traced.settings)
    rule, problem = context.rules.get(traced.path), None
    quantized = rule is None or rule.quantize or traced.is_integer
    if quantized and not op.activation_bits:
        quantized = False
        if not context.config.allow_float:
            problem = Problem(f"{op.name} has no integer kernel", _IN_FLOAT)
    if max(map(len, (traced.shape, *traced.operand_shapes))) > op.most_axes:
        problem = Problem(f"{traced.op.name} has more than {op.most_axes} axes", _FEWER_AXES)
    choices = [quantized]
    if quantized and context.config.allow_float and not (op.has_weights or traced.is_integer):
        choices = [False, True] if op.prefers_float else [True, False]
    reasons = []
    for choice in choices:
        try:
            spec = make_spec(op, settings, with_rule(context.config, rule), choice)
            return replace(node, spec=spec, problem=problem)
        except UnsupportedOp as reason:
            reasons.append(str(reason))
    return replace(node, problem=Problem(reasons[0], _OTHER_TYPES))


def keep_moves_in_float(plan: Plan, _: Context) -> Plan:
    """Between two float ops, values that are only moved need no rounding."""
    nodes, moves = list(plan.nodes), set()
    in_float = {node.index for node in nodes if node.spec and not node.spec.quantized}
    for node in nodes:
        if isinstance(node.op, Movement) and node.inputs[0] in in_float:
            in_float.add(node.index)
            moves.add(node.index)
    read_as_integers: set[int | None] = set()
    for node in reversed(plan.nodes):
        if node.spec and node.index in moves and node.index not in read_as_integers:
            nodes[node.index] = replace(node, spec=node.spec._replace(quantized=False))
        elif node.is_quantized:
            read_as_integers.update(node.inputs)
    return plan.with_nodes(nodes)


def quantize_between_integers(plan: Plan, context: Context) -> Plan:
    """An op that prefers float gains nothing by it if its operand and its result are rounded."""
    nodes, readers = list(plan.nodes), plan.readers()
    for node in plan.nodes:
        if node.spec is None or node.spec.quantized or not node.spec.op.prefers_float:
            continue
        rule = context.rules.get(node.traced[0].path)
        if rule and not rule.quantize:
            continue
        spec = make_spec(node.spec.op, node.spec.settings, with_rule(context.config, rule), True)
        before = [plan.nodes[index].spec for index in node.inputs if index is not None]
        after = [plan.nodes[index].spec for index in readers[node.index]]
        given = {each and each.quantized and each.op.output_bits(each) for each in before}
        if given == {each.bits for each in after if each and each.quantized} == {spec.bits}:
            nodes[node.index] = replace(node, spec=spec)
    return plan.with_nodes(nodes)
