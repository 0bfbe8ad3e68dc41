"""The tables by which a running call finds its node, and `eval()` finds the node's spec."""

from collections import defaultdict
from dataclasses import replace

from qat.core.op import Movement
from qat.core.plain import PLAIN_SITE
from qat.core.program import spec_key
from qat.graph.plan import CallSite, Context, ModuleSites, Plan, SiteKey
from qat.graph.trace import TraceNode


def key_programs(plan: Plan, _: Context) -> Plan:
    """Float computes moves and indices exactly, so only the other nodes run as integer ops."""
    return plan.with_nodes(
        replace(node, program_key=spec_key(node.spec))
        if node.spec
        and node.spec.quantized
        and not (node.is_integer or isinstance(node.op, Movement))
        else node
        for node in plan.nodes
    )


def index_sites(plan: Plan, context: Context) -> Plan:
    trace = context.trace
    node_of = {traced: node for node in plan.nodes for traced in node.traced}
    index = {traced: i for i, traced in enumerate(plan.traced)}
    has_plain_values = any(traced.is_plain for traced in index)
    plain = [traced for traced in trace.nodes if traced.is_plain and has_plain_values]
    made_by = {**index, **dict.fromkeys(plain, PLAIN_SITE)}
    sites: dict[TraceNode, CallSite] = {}
    by_key: dict[SiteKey, list[CallSite | None]] = defaultdict(list)
    by_place: dict[tuple[str, str], list[CallSite]] = defaultdict(list)
    live = {traced.position for traced in index}
    fallbacks = frozenset(place for place, made in trace.fallbacks.items() if live & made)
    for traced in trace.nodes:
        is_seen = fallbacks.issuperset(traced.fallbacks)  # or else the function runs as it is
        if not (is_seen and all(source in made_by for source in traced.sources)):
            continue
        operands = tuple(made_by[x] if isinstance(x, TraceNode) else x for x in traced.operands)
        key = traced.path, traced.op.name if traced.op else traced.name, traced.settings, operands
        if node := node_of.get(traced):
            ends = node.traced[0] is traced, node.traced[-1] is traced
            mask_position = traced.masking.position if traced.masking else None
            sites[traced] = CallSite(index[traced], key, node, *ends, mask_position)
        if traced.op:
            by_key[key].append(sites.get(traced))
            by_place[key[:2]] += [sites[traced]] if traced in sites else []

    modules = {
        path: ModuleSites(
            {name: index[traced] for name, traced in visit.arguments.items() if traced in index},
            tuple(
                index[traced]
                for traced in trace.nodes[visit.span]
                if traced in index and not (traced.is_input or traced.is_plain)
            ),
            visit.calls,
        )
        for path, visit in trace.visits.items()
    }
    return replace(
        plan,
        sites=tuple(sites.values()),
        modules=modules,
        by_key={key: tuple(found) for key, found in by_key.items() if any(found)},
        by_place={place: tuple(found) for place, found in by_place.items()},
        fallbacks=fallbacks,
        retains_activations=trace.retains_activations,
        writes_parts=trace.writes_parts,
        has_plain_values=has_plain_values,
        may_loop=any(visit.calls > 1 for visit in trace.visits.values())
        or any(traced.op and traced.op.is_loop_body(traced.settings) for traced in index),
    )
