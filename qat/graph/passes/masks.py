"""A mask must be one that the file can compute, and must lead to an op that takes masked scores."""

import math
from dataclasses import replace

from qat.core.inserted import REQUANTIZE
from qat.core.op import FusedOpSpec
from qat.core.plain import PLAIN_SITE
from qat.graph.mask_functions import can_follow
from qat.graph.masking import ancestors, is_decision
from qat.graph.naming import name_nodes
from qat.graph.plan import Context, Plan, PlanNode
from qat.graph.trace import Problem, TraceNode
from qat.targets import TARGETS

_MISPLACED = "a mask, or a constant near minus infinity, is covered only before a softmax"
_AS_ARGUMENT = "Compute the mask outside the model, and pass it as an argument."


def mask_arguments(plan: Plan) -> set[str]:
    return {node.name for node in _mask_nodes(plan) if node.is_input}


def plain_arguments(plan: Plan) -> set[str]:
    """The arguments that export must follow as it does masks."""
    integers = {node.index: node for node in plan.nodes if node.is_integer}
    readers = [node for node in plan.nodes if not integers.keys().isdisjoint(node.inputs)]
    if all(node.op and node.op.takes_integers and not node.is_plain for node in readers):
        return mask_arguments(plan)
    return mask_arguments(plan) | {node.name for node in integers.values() if node.spec is None}


def _mask_nodes(plan: Plan) -> list[TraceNode]:
    masks = [traced.masking.source for traced in plan.traced if traced.masking]
    return ancestors(masks, set(filter(is_decision, plan.traced)))


def check_masks(plan: Plan, context: Context) -> Plan:
    """Also tells the last mask before a softmax its axis, and gives masks the softmax's types."""
    nodes, readers = list(plan.nodes), plan.readers()
    live = {node.traced[0] for node in plan.nodes}
    for node in reversed(plan.nodes):
        if (masking := node.traced[0].masking) is None:
            continue
        problem = _unfollowable(masking.source, live)
        if not masking.op.blocks_scores:
            nodes[node.index] = replace(node, problem=problem or node.problem)
            continue
        own = [nodes[index] for index in readers[node.index]]
        if not problem and (spec := _before_maximum(plan, node, own)):
            nodes[node.index] = replace(node, spec=spec)
            continue
        axes = {_softmax_axis(node, reader) for reader in own}
        is_taken = all(_takes_masked_scores(reader.traced[0]) for reader in own)
        if not is_taken or (node.index in plan.ends and not (problem or node.problem)):
            problem = Problem(_MISPLACED)
        elif len(axes) > 1 or -1 in axes:
            problem = Problem("masked scores must go to one softmax, along one of their own axes")
        if problem:
            nodes[node.index] = replace(node, problem=problem)
        elif own and (spec := node.spec) and (taken := own[0].spec):
            if taken.quantized or taken.op.is_mask:  # no range between them could hold a mask
                spec = spec._replace(quantized=taken.quantized, bits=taken.bits)
            if (axis := axes.pop()) is not None:
                spec = spec._replace(settings=spec.op.before_softmax(spec.settings, axis))
            nodes[node.index] = replace(node, spec=spec)
    return replace(plan, nodes=tuple(nodes), mask_ranges=_ranges_as_data(plan, context))


def _before_maximum(plan: Plan, node: PlanNode, readers: list[PlanNode]) -> FusedOpSpec | None:
    if node.spec is None or node.index in plan.ends:
        return None
    is_first = not any(source.masking for source in node.traced[0].sources)
    if not (is_first and all(reader.op and reader.op.takes_maximum for reader in readers)):
        return None
    settings = node.spec.op.before_maximum(node.spec.settings)
    return settings and node.spec._replace(settings=settings)


def _ranges_as_data(plan: Plan, context: Context) -> tuple[str, ...]:
    """The names under which older checkpoints hold ranges for masks, and for sums with them."""
    if not (applied := [traced for traced in plan.traced if traced.masking]):
        return ()
    everything, own = ancestors(plan.traced), [*_mask_nodes(plan), *applied]
    by_version = name_nodes(everything, context.modules), name_nodes(everything, context.modules, 1)
    return tuple(sorted({names[node].range for names in by_version for node in own}))


def _takes_masked_scores(reader: TraceNode) -> bool:
    op = reader.masking.op if reader.masking else reader.op
    return op is not None and op.takes_masked_scores


def _softmax_axis(node: PlanNode, reader: PlanNode) -> int | None:
    """The axis of `node` that `reader` normalizes, or -1 if a reshape has made a new one."""
    traced = reader.traced[0]
    if traced.masking or not _takes_masked_scores(traced):
        return None
    shape, dim = traced.operand_shapes[0], traced.settings.dim
    wanted = shape[dim], math.prod(shape[dim + 1 :])
    if shape == node.shape:
        return int(dim)
    found = [a for a, n in enumerate(node.shape) if (n, math.prod(node.shape[a + 1 :])) == wanted]
    return found[-1] if found else -1


def _unfollowable(mask: TraceNode | None, live: set[TraceNode]) -> Problem | None:
    decided = set(filter(is_decision, live))
    for node in ancestors([mask], decided):
        if node.is_input or node in decided:
            continue
        if not can_follow(node.name):
            return Problem(f"a mask that is made with {node.name} is not covered yet", _AS_ARGUMENT)
        if node.problem and "through a view" in node.problem.text:
            return Problem(f"in a mask, {node.problem.text}", _AS_ARGUMENT)
        if node in live and not node.is_integer:
            text = f"a mask is made from the result of {node.name}, which is rounded as data"
            return Problem(text, _AS_ARGUMENT)
    return None


def keep_masks_unrounded(plan: Plan, context: Context) -> Plan:
    """A float argument that is both a mask and data is rounded on its way to each layer."""
    nodes, names = list(plan.nodes), mask_arguments(plan)
    for node in plan.nodes:
        if not (node.traced and node.traced[0].is_input and node.name in names and node.has_kind):
            continue
        readers = [n for n in nodes if n.is_quantized and node.index in n.inputs]
        spec = FusedOpSpec(REQUANTIZE, None, TARGETS[context.config.target])
        index, name = len(nodes), f"{node.name}/int{node.bits}"
        rounded = replace(node, index=index, name=name, traced=(), range_names=())
        nodes.append(replace(rounded, spec=spec, inputs=(node.index,)))
        nodes[node.index] = replace(
            node, fixed=None, observes=None, ranges=(), rounds=False, shares_with=()
        )
        for reader in readers:
            inputs = tuple(index if each == node.index else each for each in reader.inputs)
            if reader.traced:
                nodes[reader.index] = replace(reader, inputs=inputs)
            else:  # a change of type, which now starts from float
                nodes[reader.index] = replace(reader, program_key="")
    return plan.with_nodes(nodes)


def match_any_mask(plan: Plan, _: Context) -> Plan:
    """A mask is a constant to the plan, but a running call may know it as an argument's."""
    by_key, index = dict(plan.by_key), {traced: i for i, traced in enumerate(plan.traced)}
    decided = set(filter(is_decision, plan.traced))
    for site in plan.sites:
        masking, (path, op, settings, operands) = site.node.traced[0].masking, site.key
        if not (masking and masking.source and masking.position is not None):
            continue
        # One that is only cast or moved to a device is still known as what it was made from.
        makers = {index.get(each, -1) for each in ancestors([masking.source], decided)}
        for position in (i for i, operand in enumerate(operands) if operand == "constant"):
            for made_by in {-1, PLAIN_SITE, *makers}:
                others = (*operands[:position], made_by, *operands[position + 1 :])
                by_key.setdefault((path, op, settings, others), plan.by_key[site.key])
    return replace(plan, by_key=by_key)
