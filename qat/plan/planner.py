"""From a recording to a plan: what is live, what fuses, and which scales are shared."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import nn

from qat.config import Config, Rule, assign_rules
from qat.errors import QatError
from qat.kernels.fake_quant import UNBOUNDED
from qat.ops.activations import FixedRange
from qat.ops.base import OPS, Layer, ScaleRule
from qat.ops.clamp import CLAMP, compose
from qat.ops.exact import encode
from qat.ops.norm import BATCH_NORM
from qat.ops.weighted import LINEAR, Weighted
from qat.plan.naming import name_events
from qat.plan.recording import Event, Recording
from qat.plan.scope import describe
from qat.plan.sites import Entry, Plan, Site, SiteKey, Step

_NO_RULE = Rule("*")
_MOST_PROBLEMS_SHOWN = 10


@dataclass
class _Chain:
    """The events of one step."""

    events: list[Event]
    step: Step
    readers: list[Step] = field(default_factory=list)


def make_plan(recording: Recording, modules: Mapping[str, nn.Module], config: Config) -> Plan:
    outputs = {name: e for name, e in recording.outputs.items() if e and not e.is_loss}
    ends = list(outputs.values()) or _feeding_losses(recording)
    if not ends:
        raise QatError(
            "no result of forward can be traced to a tensor among its arguments, so there is "
            "nothing to quantize. Values that pass through NumPy or TorchScript cannot be followed."
        )
    live = _ancestors(recording.events, ends)
    names = name_events(live, modules)
    chain_of = _fuse(live, ends, assign_rules(config, modules), config)
    _refuse_problems(live, config)

    chains = [chain_of[event] for event in live if chain_of[event].events[0] is event]
    for chain in chains:
        chain.step.name = names[chain.events[0]].tensor
    _share_scales(chains, [names[chain.events[0]].range for chain in chains], ends)

    index = {event: position for position, event in enumerate(live)}
    sites: dict[Event, Site] = {}
    by_key: dict[SiteKey, list[Site | None]] = defaultdict(list)
    by_place: dict[tuple[str, str], list[Site]] = defaultdict(list)
    for event in recording.events:
        if not all(source in index for source in event.sources):
            continue
        operands = tuple(index[x] if isinstance(x, Event) else x for x in event.operands)
        key = event.path, event.op.name if event.op else event.name, event.settings, operands
        if event in index:
            first, last = (chain_of[event].events[end] is event for end in (0, -1))
            sites[event] = Site(index[event], key, chain_of[event].step, first, last)
        if event.op:
            by_key[key].append(sites.get(event))
            by_place[key[:2]] += [sites[event]] if event in sites else []

    return Plan(
        steps=[chain.step for chain in chains],
        sites=list(sites.values()),
        outputs={name: chain_of[event].step.index for name, event in outputs.items()},
        left_out=[name for name in recording.outputs if name not in outputs],
        entries={
            path: Entry(
                {name: index[event] for name, event in visit.arguments.items() if event in index},
                [index[event] for event in recording.events[visit.span] if event in index],
                visit.calls,
            )
            for path, visit in recording.visits.items()
        },
        by_key={key: found for key, found in by_key.items() if any(found)},
        by_place=dict(by_place),
    )


def _feeding_losses(recording: Recording) -> list[Event]:
    """For a `forward` that returns only losses: the last covered ops before them."""
    pending = [event for event in recording.outputs.values() if event]
    seen: dict[Event, bool] = {}
    while pending:
        event = pending.pop()
        if event not in seen:
            seen[event] = not event.is_loss and event.op is not None
            pending += [] if seen[event] else event.sources
    return [event for event, is_end in seen.items() if is_end]


def _ancestors(events: list[Event], ends: list[Event]) -> list[Event]:
    live = set(ends)
    for event in reversed(events):
        if event in live:
            live.update(event.sources)
    return [event for event in events if event in live]


def _fuse(
    live: list[Event], ends: list[Event], rules: Mapping[str, Rule], config: Config
) -> dict[Event, _Chain]:
    uses = Counter([*ends, *(source for event in live for source in event.sources)])
    chain_of: dict[Event, _Chain] = {}
    count = 0
    for event in live:
        rule = rules.get(event.path, _NO_RULE)
        if event.op in (BATCH_NORM, CLAMP):
            (source,) = event.sources
            if uses[source] == 1 and _absorb(chain_of[source], event, rule):
                chain_of[event] = chain_of[source]
                chain_of[event].events.append(event)
                continue
        if event.op is BATCH_NORM:
            event.problem = (
                "batch_norm cannot be folded. It must directly follow a convolution or Linear that "
                "nothing else reads, over the same channels and under the same rule"
            )

        step = Step(count, event.name)
        count += 1
        if event.op:
            dense = (
                config.per_channel_dense
                if rule.per_channel_dense is None
                else rule.per_channel_dense
            )
            bounds = event.settings if event.op is CLAMP else UNBOUNDED
            per_channel = dense or event.op is not LINEAR
            step.layer = Layer(
                event.op.name, event.settings, bounds, None, per_channel, rule.quantize
            )
            step.inputs = tuple(
                chain_of[x].step.index if isinstance(x, Event) else None for x in event.operands
            )
        for source in event.sources:
            chain_of[source].readers.append(step)
        chain_of[event] = _Chain([event], step)
    return chain_of


def _absorb(chain: _Chain, event: Event, rule: Rule) -> bool:
    """Fold a batch norm or fuse a clamp into the step, if the runtime can."""
    head, step = chain.events[0], chain.step
    if head.op is None or step.layer is None or (step.layer.quantized and not rule.quantize):
        return False
    if event.op is CLAMP:
        if head.op.absorbs_clamp:
            step.layer = step.layer._replace(bounds=compose(step.layer.bounds, event.settings))
        return head.op.absorbs_clamp
    folds = (
        isinstance(head.op, Weighted)
        and len(chain.events) == 1
        and head.op.channel_axis(len(head.shape)) == 1
        and event.operand_shape[:2] == head.shape[:2]
        and ("", "") not in event.parameters
    )
    if folds:
        step.layer = step.layer._replace(norm_eps=event.settings[0])
        step.norm = tuple(event.parameters)
    return folds


def _refuse_problems(live: list[Event], config: Config) -> None:
    problems = [
        f"{event.problem}, in {describe(event.path)}{event.source_line}"
        for event in live
        if event.problem
    ]
    if not problems:
        return
    shown = list(dict.fromkeys(problems))
    if len(shown) > _MOST_PROBLEMS_SHOWN:
        shown[_MOST_PROBLEMS_SHOWN:] = [f"and {len(shown) - _MOST_PROBLEMS_SHOWN} more"]
    raise QatError(
        f"cannot quantize the model: {'; '.join(shown)}. Use covered ops there, or move that part "
        "out of the model. For a loss, list the argument that holds the labels in "
        f"Config.training_inputs, now {config.training_inputs}."
    )


def _share_scales(chains: list[_Chain], range_names: list[str], ends: list[Event]) -> None:
    """Give each step its scale rule, and join the ranges of steps that must have one scale."""
    groups: list[list[Step]] = []  # by step; steps that share a scale share one list
    for chain, range_name in zip(chains, range_names, strict=True):
        step, layer = chain.step, chain.step.layer
        groups.append([step])
        if layer is None or not layer.quantized:
            read_as_integers = any(r.layer and r.layer.quantized for r in chain.readers)
            if read_as_integers or (layer is None and chain.events[0] in ends):
                step.observes, step.rounds = range_name, True
            continue

        op = OPS[layer.op]
        step.encoded_layer = encode(layer)
        step.fixed, step.rounds = op.fixed, op.rounds or layer.bounds != UNBOUNDED
        step.feeds_only_loss = (
            isinstance(op, FixedRange) and op.is_probability and not chain.readers
        )
        if op.rule is ScaleRule.OBSERVED:
            step.observes = range_name
        elif op.rule is ScaleRule.SAME:
            sources = [None if i is None else chains[i].step for i in step.inputs]
            kinds = {source.fixed if source else "constant" for source in sources}
            if len(kinds) == 1 and sources[0]:
                step.fixed = sources[0].fixed
            else:  # constants and fixed ranges are requantized to a range that covers them
                step.observes, step.rounds = range_name, True
            for source in sources:
                if source and not source.fixed:
                    _join(groups, step, source)

    for group in {id(group): group for group in groups}.values():
        ranges = tuple(sorted({member.observes for member in group if member.observes}))
        for member in group:
            member.ranges = ranges


def _join(groups: list[list[Step]], first: Step, second: Step) -> None:
    smaller, larger = sorted((groups[first.index], groups[second.index]), key=len)
    if smaller is not larger:
        larger += smaller
        for member in smaller:
            groups[member.index] = larger
