"""The ranges that the user fixes, by `Config.input_ranges` or by a rule, and headroom."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from qat.config import Config, Range, selects
from qat.core.op import ScaleRule
from qat.errors import QatError, unknown_name
from qat.graph.plan import Context, Plan, PlanNode
from qat.intercept.forward import PatchedForward, describe


def check_input_names(config: Config, forward: PatchedForward) -> None:
    """As far as the signature tells. `give_ranges` sees the arguments themselves."""
    is_open = forward.takes_any_count or forward.takes_any_keyword or forward.owner.zones
    for name in config.input_ranges or ():
        if not is_open and name.partition(".")[0] not in forward.names:
            raise _matches_nothing(name, forward.names)


def give_ranges(plan: Plan, context: Context) -> Plan:
    nodes = [replace(node, headroom=_headroom(node, context)) for node in plan.nodes]
    for node, wanted in (*_of_inputs(plan, context), *_of_rules(plan, context)):
        if (other := nodes[node.index].given_range) not in (None, wanted):
            raise QatError(f"{node.name} is given two ranges, {other} and {wanted}")
        nodes[node.index] = replace(nodes[node.index], given_range=wanted)
    return plan.with_nodes(nodes)


def _headroom(node: PlanNode, context: Context) -> float:
    rules = (context.rules.get(traced.path) for traced in node.traced if not traced.is_input)
    return max((rule.headroom or 1.0 for rule in rules if rule), default=1.0)


def _of_inputs(plan: Plan, context: Context) -> Iterator[tuple[PlanNode, Range]]:
    """A container's name stands for the tensors in it that have no range of their own."""
    ranges, given = context.config.input_ranges or {}, context.trace.visits[""].arguments
    for name in ranges:
        own, top = [each for each in given if _is_within(each, name)], name.partition(".")[0]
        is_passed = any(_is_within(each, top) for each in given)
        if not own and (is_passed or top not in context.trace.parameter_names):
            raise _matches_nothing(name, list(given))
        if own and all(given[each].is_integer or given[each].raw_qparams for each in own):
            raise QatError(f"input_ranges names {name!r}, whose integer type fixes its range")
    for node in plan.nodes:
        names = [name for name in ranges if _is_within(node.name, name)]
        if names and node.spec is None and not (node.is_integer or node.is_raw):
            yield node, ranges[max(names, key=len)]


def _is_within(name: str, container: str) -> bool:
    return f"{name}.".startswith(f"{container}.")


def _matches_nothing(name: str, known: list[str]) -> QatError:
    return QatError(f"input_ranges matches nothing: {unknown_name('argument', name, known)}")


def _of_rules(plan: Plan, context: Context) -> Iterator[tuple[PlanNode, Range]]:
    node_at = {traced.position: node for node in plan.nodes for traced in node.traced}
    for path, visit in context.trace.visits.items():
        rule = context.rules.get(path)
        if not (rule and rule.output_range and selects(rule, path, context.modules[path])):
            continue
        results = [owner_of_range(plan, node_at[p]) for p in sorted(visit.results & set(node_at))]
        usable = [n for n in results if not (n.is_integer or n.is_raw) and n.selected_state is None]
        if results and not usable:
            raise QatError(f"{describe(path)} returns nothing that could have an output_range")
        yield from ((node, rule.output_range) for node in usable)


def owner_of_range(plan: Plan, node: PlanNode) -> PlanNode:
    """An op that must keep the scale of its one input passes a range back to that."""
    while node.spec and node.spec.quantized and node.spec.op.rule is ScaleRule.SAME:
        (source, *others), op = node.inputs, node.spec.op
        has_own = op.adds_values(node.spec.settings) or node.selected_state is not None
        if source is None or others or has_own:
            break
        node = plan.nodes[source]
    return node


def check_given_ranges(plan: Plan, _: Context) -> Plan:
    for node in plan.nodes:
        if node.given_range is None:
            continue
        if node.fixed is None:
            raise QatError(f"{node.name} stays in float, so it cannot be given a range")
        (low, high), (scale, lowest, highest) = node.given_range, node.fixed.row
        least, greatest = (lowest - 1) * scale, (highest + 1) * scale
        if not (least <= low and high <= greatest < 2 * max(-low, high) + 2 * scale):
            raise QatError(
                f"{node.name} cannot be given the range {node.given_range}: a kernel fixes it, "
                f"at {lowest * scale:.3g} to {highest * scale:.3g}"
            )
    return plan


def share_headroom(plan: Plan, _: Context) -> Plan:
    """Nodes with one scale all get the most that any of them is given."""
    most: dict[object, float] = defaultdict(float)
    for node in plan.nodes:
        most[node.tie or node.ranges] = max(most[node.tie or node.ranges], node.headroom)
    return plan.with_nodes(
        replace(node, headroom=most[node.tie or node.ranges] if node.ranges else 1.0)
        for node in plan.nodes
    )
