"""From a recording to a plan: what is live, and what folds and fuses."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from qat.config import Config, Rule, assign_rules
from qat.errors import QatError
from qat.kernels.fake_quant import UNBOUNDED
from qat.ops.activations import SOFTMAX
from qat.ops.base import OPS, Layer, Movement, Uncovered
from qat.ops.clamp import CLAMP, compose
from qat.ops.masking import MASK
from qat.ops.norm import BATCH_NORM
from qat.ops.recurrent.cell import Cell
from qat.ops.recurrent.layer import Recurrent
from qat.ops.recurrent.packing import PACK
from qat.ops.weighted import LINEAR, Weighted
from qat.plan.masks import can_follow
from qat.plan.naming import name_events, with_fusions
from qat.plan.precision import with_precision
from qat.plan.recording import Event, Recording
from qat.plan.scales import assign_scales
from qat.plan.scope import describe
from qat.plan.sites import Entry, Plan, Site, SiteKey, Step

_NO_RULE = Rule("*")
_MOST_PROBLEMS_SHOWN = 40
_NOT_FOR_SOFTMAX = "a mask, or a constant near minus infinity, is covered only before a softmax"
_IN_FLOAT = "Config(allow_float=True) runs what has no integer kernel in float."
_OTHER_TYPES = "Change the layer, the target, Config.recurrent_lowering, or the types by a Rule."


@dataclass
class _Chain:
    """The events of one step."""

    events: list[Event]
    step: Step


def make_plan(recording: Recording, modules: Mapping[str, nn.Module], config: Config) -> Plan:
    outputs = {name: e for name, e in recording.outputs.items() if e and not e.is_loss}
    ends = list(outputs.values()) or _feeding_losses(recording)
    live = _ancestors(recording.events, ends)
    for origins, error in recording.escapes:
        # Integers may leave as lengths for packing, as long as the file does not read them too.
        if origins & set(live) or not any(event.op is PACK for event in live):
            raise error
    if not ends:
        raise QatError(
            "no result of forward can be traced to a tensor among its arguments, so there is "
            "nothing to quantize. Values that pass through NumPy or TorchScript cannot be followed."
        )
    names = name_events(live, modules)
    chain_of = _fuse(live, ends, assign_rules(config, modules), config)
    _check_masks(live, ends)
    _refuse_problems(live, config)
    _keep_moves_in_float([chain.step for chain in chain_of.values()])

    chains = [chain_of[event] for event in live if chain_of[event].events[0] is event]
    for chain in chains:
        chain.step.name = names[chain.events[0]].tensor
    steps = [chain.step for chain in chains]
    range_names = [with_fusions(names[c.events[0]].range, c.step.layer) for c in chains]
    assign_scales(
        steps,
        range_names,
        [chain_of[event].step.index for event in ends],
        config,
    )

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
        steps=steps,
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
        leaks=recording.leaks,
        may_loop=any(visit.calls > 1 for visit in recording.visits.values())
        or any(isinstance(e.op, Recurrent) and not Cell(*e.settings).label for e in live),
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
        quantized = rule.quantize or event.is_integer
        if event.op and config.target not in event.op.targets:
            event.problem = f"target {config.target!r} has no kernel for {event.op.name}"
        elif event.op and max(map(len, (event.shape, *event.operand_shapes))) > event.op.most_axes:
            event.problem = f"{event.op.name} has more than {event.op.most_axes} axes"
            event.way_out = "Merge some axes with a reshape first."
        elif event.op and quantized and not event.op.has_integer_form:
            quantized = False
            if not config.allow_float:
                event.problem, event.way_out = f"{event.op.name} has no integer kernel", _IN_FLOAT

        step = Step(count, event.name, is_integer=event.is_integer)
        count += 1
        if event.op:
            dense = (
                config.per_channel_dense
                if rule.per_channel_dense is None
                else rule.per_channel_dense
            )
            bounds = event.settings if event.op is CLAMP else UNBOUNDED
            per_channel = dense or event.op is not LINEAR
            options = bounds, None, per_channel, quantized, config.target
            step.layer = Layer(event.op.name, event.settings, *options)
            try:
                step.layer = with_precision(step.layer, config, rule)
            except Uncovered as reason:
                event.problem, event.way_out = str(reason), _OTHER_TYPES
            step.inputs = tuple(
                chain_of[x].step.index if isinstance(x, Event) else None for x in event.operands
            )
            if event.is_masking and event.op is not MASK:
                step.layer = step.layer._replace(op=MASK.name, settings=(True,))
                step.inputs = tuple(index for index in step.inputs if index is not None)
        chain_of[event] = _Chain([event], step)
    return chain_of


def _absorb(chain: _Chain, event: Event, rule: Rule) -> bool:
    """Fold a batch norm or fuse a clamp into the step, if the runtime can."""
    head, step = chain.events[0], chain.step
    if (
        head.op is None
        or step.layer is None
        or head.is_masking
        or (step.layer.quantized and not rule.quantize)
    ):
        return False
    if event.op is CLAMP:
        if head.op.absorbs_clamp:
            step.layer = step.layer._replace(bounds=compose(step.layer.bounds, event.settings))
        return head.op.absorbs_clamp
    folds = (
        isinstance(head.op, Weighted)
        and len(chain.events) == 1
        and head.op.channel_axis(len(head.shape)) == 1
        and event.operand_shapes[0][:2] == head.shape[:2]
        and ("", "") not in event.parameters
    )
    if folds:
        step.layer = step.layer._replace(norm_eps=event.settings[0])
        step.norm = tuple(event.parameters)
    return folds


def _check_masks(live: list[Event], ends: list[Event]) -> None:
    for event in ends:
        event.problem = event.problem or (_NOT_FOR_SOFTMAX if event.is_masking else None)
    for event in live:
        for source in event.sources:
            if source.is_masking and not (event.is_masking or event.op is SOFTMAX):
                source.problem = _NOT_FOR_SOFTMAX
        way, pending = set(), [event.mask] if event.mask else []
        while pending:
            way.add(step := pending.pop())
            pending += [source for source in step.sources if source not in way]
        inputs = [step for step in way if step.is_input]
        if lost := sorted(s.name for s in way if not (s.is_input or can_follow(s.name))):
            event.problem = f"a mask that is made with {lost[0]} is not covered yet"
        elif len(inputs) > 1 or any(step in live and not step.is_integer for step in inputs):
            event.problem = "a mask must come from one argument, which holds no float data"


def _keep_moves_in_float(steps: list[Step]) -> None:
    """Between two float ops, values that are only moved need no rounding."""
    moves: dict[int | None, Step] = {}
    in_float = {step.index for step in steps if step.layer and not step.layer.quantized}
    for step in steps:
        if step.layer and isinstance(OPS[step.layer.op], Movement) and step.inputs[0] in in_float:
            in_float.add(step.index)
            moves[step.index] = step
    read_as_integers: set[int | None] = set()
    for step in reversed(steps):
        if step.layer and step.index in moves and step.index not in read_as_integers:
            step.layer = step.layer._replace(quantized=False)
        if step.layer and step.layer.quantized:
            read_as_integers.update(step.inputs)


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
    usual = (
        "Use covered ops there, or move that part out of the model. For a loss, list the argument "
        f"that holds the labels in Config.training_inputs, now {config.training_inputs}."
    )
    ways = dict.fromkeys(event.way_out or usual for event in live if event.problem)
    raise QatError(f"cannot quantize the model: {'; '.join(shown)}. {' '.join(ways)}")
