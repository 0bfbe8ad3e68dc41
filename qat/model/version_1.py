"""The migration of range names from version 1.

There, a range was named after the first op of its layer and what was fused into that, as in
`conv after x normalized within 0 to inf`. Only a trace can tell which tensor that is. So such a
range is kept under a marked name, in checkpoints too, until a plan has a tensor that fits it.
"""

from collections.abc import Container, Iterator, Mapping

from torch import nn

from qat.graph.naming import name_nodes, split_part_name
from qat.graph.plan import Plan
from qat.graph.trace import TraceNode
from qat.kernels.fake_quant import UNBOUNDED
from qat.ops.clamp import CLAMP, compose
from qat.ops.norm import BATCH_NORM

_MARK = "(version 1) "
_PARTS = {"reciprocal": "inner 0"}


def marked(name: str) -> str:
    return _MARK + name


def is_marked(name: str) -> bool:
    return name.startswith(_MARK)


def is_of_a_mask(name: str, plan: Plan) -> bool:
    """Whether version 1 took for data what is now a mask, which needs no range."""
    return name.removeprefix(_MARK) in plan.mask_ranges


def old_names(plan: Plan, modules: Mapping[str, nn.Module]) -> dict[str, list[str]]:
    """For each range and learned scale of the plan, the marked names that it may have had.

    The first is the one that it had if version 1 fused what this release fuses.
    """
    heads = name_nodes(plan.traced, modules, version=1)
    names: dict[str, list[str]] = {}
    owners: dict[str, list[str]] = {}
    for node in [node for node in plan.nodes if node.traced]:
        for each, name in zip(node.traced, node.range_names, strict=True):
            chains = sorted(_chains(each), key=lambda chain: chain[0] is not node.traced[0])
            names[name] = [marked(heads[chain[0]].range + _suffix(chain)) for chain in chains]
        owners.update(dict.fromkeys(node.range_names, names[node.range_names[-1]]))
    for name in set(plan.observed_ranges) - set(names):
        owner, part = split_part_name(name)
        names[name] = [
            f"{old} {_PARTS.get(part, part)}" for old in owners.get(owner, [marked(owner)])
        ]
    for node in plan.nodes:
        if node.weights_name:
            names[node.weights_name] = [marked(node.weights_name)]
    return names


def renamed_ranges(
    plan: Plan, names: Mapping[str, list[str]], old: Container[str]
) -> dict[str, str]:
    """For each range of the plan that `old` holds, its name there."""
    return _first_in(old, {name: names[name] for name in plan.observed_ranges})


def renamed_scales(
    plan: Plan, names: Mapping[str, list[str]], old: Container[str]
) -> dict[str, str]:
    """The same for learned scales, where a group's was that of any one member."""
    groups = _scale_groups(plan).items()
    return _first_in(
        old, {name: sorted(o for m in group for o in names[m]) for name, group in groups}
    )


def in_old_order(plan: Plan, names: Mapping[str, list[str]]) -> list[str]:
    """The learned scales as version 1 laid them out, which a stored optimizer state relies on."""
    groups = _scale_groups(plan)
    return sorted(groups, key=lambda name: (min(names[member][0] for member in groups[name]), name))


def _scale_groups(plan: Plan) -> dict[str, tuple[str, ...]]:
    shared = {node.ranges[0]: node.ranges for node in plan.nodes if node.may_clip}
    return {name: shared.get(name, (name,)) for name in plan.learned_names}


def _first_in(old: Container[str], candidates: Mapping[str, list[str]]) -> dict[str, str]:
    found = {name: [each for each in own if each in old] for name, own in candidates.items()}
    return {name: own[0] for name, own in found.items() if own}


def _chains(last: TraceNode) -> Iterator[list[TraceNode]]:
    """Each run of calls up to `last` that version 1 may have fused: an op, a norm and clamps."""
    chain = [last]
    while True:
        yield chain
        if chain[0].op not in (CLAMP, BATCH_NORM) or any(n.op is BATCH_NORM for n in chain[1:]):
            return
        chain = [chain[0].sources[0], *chain]


def _suffix(chain: list[TraceNode]) -> str:
    bounds = UNBOUNDED
    for node in chain:
        bounds = compose(bounds, node.settings) if node.op is CLAMP else bounds
    normalized = " normalized" * any(node.op is BATCH_NORM for node in chain[1:])
    return normalized + (f" within {bounds[0]:g} to {bounds[1]:g}" if bounds != UNBOUNDED else "")
