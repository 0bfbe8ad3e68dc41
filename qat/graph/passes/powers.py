"""What must keep a wide dynamic range: front ends become int16, and powers are held as roots."""

import contextlib
from dataclasses import replace

from qat.config import with_rule
from qat.core.op import FusedOpSpec, Movement, UnsupportedOp
from qat.core.powers import POWER_FORMS, ROOTS, PowerForm, PowerSettings, Role, Spectral, Use
from qat.core.support import make_spec
from qat.graph.plan import Context, Plan, PlanNode

# Pre-emphasis, a filter bank and a mel product. A logarithm any deeper is part of the network.
_MOST_LAYERS = 3


def keep_dynamic_range(plan: Plan, context: Context) -> Plan:
    uses = {node.index: use for node in plan.nodes if (use := _use(node, context))}
    logarithms, front_end = _front_ends(plan, uses)
    nodes = [_in_int16(node, context) if node.index in front_end else node for node in plan.nodes]
    readers = plan.readers()
    roles, rooted = _find_roles(plan, uses), set[int]()
    if any(role is Role.ENDS for _, role in roles.values()):
        rooted = _rooted(plan, readers, roles)

    functions = set(logarithms)  # which fuse into one table with all that leads to them
    for node in reversed(nodes):
        index, (form, role) = node.index, roles.get(node.index, (None, None))
        takes_roots = role is not Role.STARTS and not rooted.isdisjoint(node.inputs)
        reader = readers[index][0] if len(readers[index]) == 1 and index not in plan.ends else None
        leads_to_table = reader in functions and index in uses and uses[index].is_function
        if not (index in rooted or takes_roots):
            if not (index in logarithms or (leads_to_table and index in front_end)):
                continue
            form = next(each for each in POWER_FORMS if each.is_function)
        assert node.spec is not None
        spec = _in_form(node.spec, form, takes_roots, index in rooted)
        functions.update([index] if form and form.is_function else [])
        if leads_to_table and reader is not None and (last := nodes[reader].spec):
            spec = spec._replace(bits=last.bits, form=last.form)
            node = replace(node, name=nodes[reader].name)
        nodes[index] = replace(node, spec=spec, is_widened=True)
    return plan.with_nodes(nodes)


def _use(node: PlanNode, context: Context) -> Use | None:
    (traced,), spec = node.traced, node.spec
    if not (spec and spec.quantized) or node.problem or node.is_integer or traced.masking:
        return None
    if spec.op.data_operands(spec.settings) is not None:
        return None
    if (rule := context.rules.get(traced.path)) and rule.output_range:
        return None
    count = sum(each is not None for each in traced.parameters)
    shapes = traced.operand_shapes
    return Use(spec.op, spec.settings, node.inputs, shapes, count, traced.has_fixed_gains)


def _front_ends(plan: Plan, uses: dict[int, Use]) -> tuple[set[int], set[int]]:
    """The logarithms of powers and spectra near the inputs, and all before them or a spectrum."""
    layers: dict[int | None, int] = {None: 0}
    wide: set[int] = set()
    logarithms, front_end = set[int](), set[int | None]()
    for node in plan.nodes:
        index, use = node.index, uses.get(node.index)
        before = max(map(layers.__getitem__, node.inputs), default=0)
        layers[index] = before + bool(node.op and node.op.has_weights)
        if use is None or layers[index] > _MOST_LAYERS:
            continue
        is_wide = not wide.isdisjoint(node.inputs)
        if is_wide and use.is_logarithm:
            logarithms.add(index)
            front_end.update(node.inputs)
        elif isinstance(use.op, Spectral):
            wide.add(index)
            front_end.update(node.inputs)
        elif is_wide or any(f.role(use) is Role.STARTS for f in POWER_FORMS if not f.is_function):
            wide.add(index)
    for node in reversed(plan.nodes):
        front_end.update(node.inputs if node.index in front_end else ())
    return logarithms, {n.index for n in plan.nodes if n.index in front_end}


def _in_int16(node: PlanNode, context: Context) -> PlanNode:
    spec, rule = node.spec, context.rules.get(node.traced[0].path)
    if spec and _use(node, context) and spec.op.is_listed:
        config = replace(with_rule(context.config, rule), activations="int16")
        with contextlib.suppress(UnsupportedOp):  # the checks will say what it loses
            spec = make_spec(spec.op, spec.settings, config, True)
    return replace(node, spec=spec, is_widened=True)


def _find_roles(plan: Plan, uses: dict[int, Use]) -> dict[int, tuple[PowerForm | None, Role]]:
    """Of the nodes that give powers or read only powers. A move needs no form."""
    roles: dict[int, tuple[PowerForm | None, Role]] = {}
    for index, use in uses.items():
        sources = [roles.get(i, (None, Role.ENDS))[1] for i in use.inputs if i is not None]
        reads_powers = Role.ENDS not in sources
        if isinstance(use.op, Movement):
            if reads_powers and plan.nodes[index].moves_input and len(sources) == 1:
                roles[index] = None, Role.KEEPS
            continue
        for form in POWER_FORMS:
            role = form.role(use) if reads_powers or not form.is_function else None
            if role is Role.STARTS or (role and reads_powers):
                roles[index] = form, role
                break
    return roles


def _rooted(
    plan: Plan, readers: list[list[int]], roles: dict[int, tuple[PowerForm | None, Role]]
) -> set[int]:
    """The powers whose readers can all take roots, and whose operands are all roots in turn."""
    taking = {index for index, (_, role) in roles.items() if role is not Role.STARTS}
    rooted = {index for index, (_, role) in roles.items() if role is not Role.ENDS}
    pending = [index for index in rooted if index in plan.ends or set(readers[index]) - taking]
    while pending:
        index = pending.pop()
        if index in rooted or index in taking:
            pending += [i for i in readers[index] if i in taking] if index in rooted else []
            pending += (
                [i for i in plan.nodes[index].inputs if i in rooted] if index in taking else []
            )
            rooted.discard(index)
            taking.discard(index)
    return rooted


def _in_form(spec: FusedOpSpec, form: PowerForm | None, takes: bool, gives: bool) -> FusedOpSpec:
    if form is not None:
        spec = spec._replace(op=form, settings=PowerSettings(((spec.op, spec.settings),), takes))
    return spec._replace(form=ROOTS if gives else "")
