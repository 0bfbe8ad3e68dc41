"""Results that the caller passes back as arguments, and that so need those arguments' qparams.

One call cannot show what the caller does, so the evidence is shapes, names and what reaches what.
An argument that is named and used as a state shares its result's qparams. One that is only named
or only used so is tied to them, which takes effect while their ranges are alike.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from qat.graph.passes.given_ranges import owner_of_range
from qat.graph.passes.qparams import assign_qparams
from qat.graph.passes.states import with_kind
from qat.graph.plan import Context, Plan, PlanNode
from qat.intercept.forward import next_name
from qat.numerics.scales import QScheme
from qat.quantizers.ties import Tie
from qat.tflite.layout import Shape

_STATE_WORDS = {
    *("state", "cache", "hidden", "cell", "carry", "mem", "memory", "buf", "buffer", "history"),
    *("past", "prev", "previous", "last", "next", "new", "tail", "overlap", "running", "context"),
    *("ema", "acc", "accumulator", "h", "c", "hx", "cx"),
}
_NO_STATE = "hidden_state"  # Transformers' word for any activation


class _Pair(NamedTuple):
    output: str
    argument: int
    is_certain: bool


def find_feedback(plan: Plan, context: Context) -> Plan:
    """Pair results with arguments, and give each certain state the type of its result."""
    pairs = [*_pairs(plan, context.trace.output_shapes), *_kept_pairs(plan)]
    if given := [pair for pair in pairs if plan.nodes[pair.argument].state]:
        plan = _unstack(plan, given, context)
    pairs = [pair._replace(is_certain=True) if pair in given else pair for pair in pairs]
    nodes = list(plan.nodes)
    certain = [pair for pair in pairs if pair.is_certain and not nodes[pair.argument].state]
    for pair in certain:
        owner = owner_of_range(plan, plan.nodes[plan.outputs[pair.output]])
        given_range = owner.given_range or nodes[pair.argument].given_range
        nodes[owner.index] = replace(nodes[owner.index], given_range=given_range)
    for _ in certain:  # one state may be the next value of another
        typed, before = assign_qparams(plan.with_nodes(nodes), context).nodes, nodes.copy()
        for pair in certain:
            result, argument = typed[plan.outputs[pair.output]], typed[pair.argument]
            if result.has_kind or result.is_quantized:
                nodes[argument.index] = replace(
                    with_kind(replace(nodes[argument.index], fixed=None), result.kind),
                    observes=argument.range_names[-1],
                    shares_with=() if result.fixed else (result.index,),
                )
        if all(nodes[p.argument].kind == before[p.argument].kind for p in certain):
            break
    return replace(
        plan,
        nodes=tuple(nodes),
        feedback={pair.output: nodes[pair.argument].name for pair in pairs},
        states=tuple(pair.output for pair in pairs if pair.is_certain),
    )


def _kept_pairs(plan: Plan) -> Iterator[_Pair]:
    for node in plan.nodes:
        if node.spec is None and node.name in plan.kept and next_name(node.name) in plan.outputs:
            yield _Pair(next_name(node.name), node.index, is_certain=True)


def _unstack(plan: Plan, pairs: list[_Pair], context: Context) -> Plan:
    """An argument that holds states of several types, or comes back in another, is a tensor like
    any other. It is int16 if any of them is, and each layer converts its part.
    """
    typed, nodes = assign_qparams(plan, context).nodes, list(plan.nodes)
    for pair in pairs:
        argument, index = nodes[pair.argument], plan.outputs[pair.output]
        origins = [typed[node.index] for node in _copied_from(plan, index)]
        is_final = all(node.selected_state is not None or node.is_stateful for node in origins)
        if not argument.observes or (is_final and {n.kind for n in origins} == {argument.kind}):
            continue
        nodes[argument.index] = replace(
            argument, state="", fixed=None, qscheme=QScheme.INT8, observes=None, rounds=False
        )
        if all(node.bits == 8 for node in origins):
            continue
        for origin in origins:  # an input that is copied into it keeps its own type
            if origin.spec is None and origin.index != argument.index:
                nodes[origin.index] = origin
        for join in _joins_behind(plan, index):
            assert join.spec is not None
            nodes[join.index] = replace(join, spec=join.spec._replace(bits=16))
    return plan.with_nodes(nodes)


def _joins_behind(plan: Plan, index: int | None) -> list[PlanNode]:
    if index is None or not _is_copy(node := plan.nodes[index]):
        return []
    earlier = [join for source in node.inputs for join in _joins_behind(plan, source)]
    return earlier if node.moves_input else [*earlier, node]


def tie_feedback(plan: Plan, _: Context) -> Plan:
    """Tie the pairs that do not have the same qparams by now."""
    arguments = {node.name: node for node in plan.nodes if node.spec is None and node.traced}
    ties: dict[tuple[str, ...], Tie] = {}
    for output, name in plan.feedback.items():
        argument, result = arguments[name], plan.nodes[plan.outputs[output]]
        if not argument.ranges or argument.state or argument.ranges == result.ranges:
            continue
        if result.fixed and result.bits == argument.bits:
            ties.setdefault(argument.ranges, Tie((argument.ranges,), result.fixed))
        elif result.ranges and result.kind == argument.kind:
            ends = argument.ranges, result.ranges
            groups = {group for end in ends for group in ties.get(end, Tie((end,))).groups}
            ties.update(dict.fromkeys(groups, Tie(tuple(sorted(groups)))))
    if not ties:
        return plan
    return plan.with_nodes(replace(node, tie=ties.get(node.ranges)) for node in plan.nodes)


def _pairs(plan: Plan, shapes: Mapping[str, Shape]) -> Iterator[_Pair]:
    nodes = plan.nodes
    arguments = [node for node in nodes if node.spec is None and node.name not in plan.kept]
    if len(arguments) < 2:
        return
    upstream: list[set[int]] = []  # the arguments that reach each node
    for node in nodes:
        sources = (upstream[index] for index in node.inputs if index is not None)
        upstream.append({node.index} if node.spec is None else set().union(*sources))

    named = [node for node in arguments if node.state or _is_named_as_state(node.name)]
    data = next((node for node in arguments if node not in named), arguments[0])
    # States usually have the same place among the results as among the arguments.
    step = -1 if data is arguments[0] else 1
    kept = set(map(next_name, plan.kept))
    free = {name: index for name, index in list(plan.outputs.items())[::step] if name not in kept}
    states = [n for n in arguments[::step] if not (n is data or n.is_integer or n.is_raw)]
    for argument in sorted(states, key=lambda node: node not in named):
        readers = {index for index in plan.ends if upstream[index] > {argument.index}}
        found = []
        for output, index in free.items():
            shape = shapes.get(output, nodes[index].shape)
            # A state is made from the data, and meets the data in a result other than itself.
            is_used = bool(readers - {index}) and bool(upstream[index] - {argument.index})
            is_named = argument in named or _is_named_as_state(output)
            if (is_used or is_named) and _fits(argument, nodes[index], shape, plan):
                has_its_name = _stem(output) == _stem(argument.name)
                is_final = _is_final_state_for(argument, nodes[index], plan)
                rank = not is_final, not has_its_name, not is_used, not _is_named_as_state(output)
                found.append((rank, _Pair(output, argument.index, is_used and is_named)))
        if found:
            pair = min(found, key=lambda each: each[0])[1]
            del free[pair.output]
            yield pair


def _fits(argument: PlanNode, result: PlanNode, shape: Shape, plan: Plan) -> bool:
    """The first axis is left out, since one plan serves every batch size."""
    if result.is_integer or (len(shape), shape[1:]) != (len(argument.shape), argument.shape[1:]):
        return False
    if argument.state != "given" or _is_final_state_for(argument, result, plan):
        return True
    # A cell's result is its first state.
    return shape == argument.shape and any(
        node.is_stateful and node.shape[0] == 1 and argument in _given_to(node, plan)
        for node in _copied_from(plan, result.index)
    )


def _given_to(layer: PlanNode, plan: Plan) -> list[PlanNode]:
    return [origin for index in layer.inputs[1:2] for origin in _copied_from(plan, index)]


def _is_final_state_for(argument: PlanNode, result: PlanNode, plan: Plan) -> bool:
    """Whether `result` is copied from the final value of a state that `argument` starts."""
    return bool(argument.state) and any(
        node.selected_state is not None
        and (layer := node.inputs[0]) is not None
        and argument in _copied_from(plan, plan.nodes[layer].inputs[1 + node.selected_state])
        for node in _copied_from(plan, result.index)
    )


def _copied_from(plan: Plan, index: int | None) -> list[PlanNode]:
    if index is None:
        return []
    node = plan.nodes[index]
    if _is_copy(node):
        return [origin for source in node.inputs for origin in _copied_from(plan, source)]
    return [node]


def _is_copy(node: PlanNode) -> bool:
    return bool(node.op and node.op.only_copies and node.selected_state is None)


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def _is_named_as_state(name: str) -> bool:
    words = (word.removesuffix("s") for word in _words(name))
    return _NO_STATE not in name and not _STATE_WORDS.isdisjoint(words)


def _stem(name: str) -> list[str]:
    return [word for word in _words(name) if word not in ("next", "new", "in", "out", "prev")]
