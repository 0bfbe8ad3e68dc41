"""Moves the size of a tensor's loud channels into the weights of the layers that read it.

Where a norm or a layer makes the tensor, its own parameters take the inverse. The float model then
computes what it did, and the file gains no op.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qat.core.op import ChannelGains
from qat.graph.plan import Plan, PlanNode
from qat.numerics.scales import INT8_STEPS, weight_limit
from qat.quantizers.observer import Observer
from qat.tuning.saved import is_parameter, owner, place_of
from qat.tuning.sensitivity import Channels, Layer, Survey

_POWERS = 0, 0.25, 0.5, 0.625, 0.75, 0.875, 1
# Quieter channels are left alike. Stretched to the full range, any of them might clip on new data.
_FLOOR = 1.5  # times the median channel's range
_ENOUGH_VALUES = 256  # With fewer, a channel may seem quiet by chance, so the floor is higher.


class Link(NamedTuple):
    """A tensor that only layers read."""

    range_name: str
    gains: ChannelGains
    readers: list[Layer]

    @property
    def tensors(self) -> list[Tensor]:
        own = [x for x in self.gains[:2] if x is not None]
        return [*own, *(layer.weight for layer in self.readers)]


def loudness(channels: Channels) -> Tensor:
    """Each channel's range, as a multiple of the quiet ones'."""
    max_abs, doubt = channels.max_abs, max(1, _ENOUGH_VALUES / channels.count) ** 0.5
    floor = max(_FLOOR * doubt * float(max_abs.median()), float(max_abs.max()) / 1024, 1e-30)
    return (max_abs / floor).clamp(min=1)


def sizes_to_move(readers: Sequence[Layer]) -> Tensor | None:
    """As much of each channel's range as gives the least noise in all, if that is any."""
    ranges = loudness(readers[0].inputs)
    power = min(_POWERS, key=lambda power: sum(_noise(each, ranges**power) for each in readers))
    return ranges**power if power else None


def _noise(layer: Layer, sizes: Tensor) -> float:
    """In its outputs, from rounding its weights and its input divided by `sizes`."""
    assert layer.node.spec is not None
    taps, channels = _taps(layer), layer.inputs
    groups, (low, high) = len(taps), _ends(channels, sizes)
    energy = taps.square().sum((1, 3)).flatten()
    of_input = ((high - low) / INT8_STEPS).square() * (energy * sizes.square()).sum()
    peaks = (taps.abs().amax(3) * sizes.view(groups, 1, -1)).amax(2)
    steps = peaks / weight_limit(layer.node.spec.weight_bits)
    power = (channels.power / sizes.square()).view(groups, -1).sum(1) * taps.shape[3]
    return float(of_input + (steps.square().sum(1) * power).sum())


def _taps(layer: Layer) -> Tensor:
    """Its weights as [groups, outputs, inputs, kernel]."""
    outputs, inputs = layer.weight.shape[:2]
    groups = len(layer.inputs.power) // inputs
    return layer.weight.detach().float().reshape(groups, outputs // groups, inputs, -1)


def _ends(channels: Channels, sizes: Tensor | float) -> Tensor:
    low, high = (channels.least / sizes).min(), (channels.greatest / sizes).max()
    return torch.stack([low.clamp(max=0), high.clamp(min=0)])


def find_links(survey: Survey) -> list[Link]:
    """Those that every plan has alike, and whose parameters nothing else uses."""
    found: dict[str, list[tuple[str, ...] | None]] = {}
    ranges = {}
    for plan in survey.plans.values():
        readers = plan.readers()
        for node in plan.nodes:
            if node.traced and (name := node.range_names[0]) in survey.gains:
                found.setdefault(name, []).append(_readers_of(survey, plan, readers, node))
                ranges[name] = node.observes or ""
    links = [
        Link(ranges[name], survey.gains[name], [survey.layers[each] for each in names])
        for name, (names, *others) in found.items()
        if names and all(other == names for other in others)
    ]
    uses = Counter(place_of(x) for each in survey.parameters.values() for x in each)
    return [link for link in links if all(_is_own(x, uses) for x in link.tensors)]


def _is_own(x: Tensor, uses: Counter[tuple[object, ...]]) -> bool:
    is_whole = place_of(x) == place_of(owner(x))
    return is_parameter(x) and uses[place_of(x)] == 1 and (is_whole or not uses[place_of(owner(x))])


def _readers_of(
    survey: Survey, plan: Plan, readers: list[list[int]], node: PlanNode
) -> tuple[str, ...] | None:
    assert node.spec is not None
    is_homogeneous = all(end == 0 or math.isinf(end) for end in node.spec.activation_range)
    is_free = node.may_clip and node.ranges == (node.observes,) and not node.given_range
    if not (is_homogeneous and is_free) or node.index in (*plan.ends, *plan.outputs.values()):
        return None
    names = tuple(_names(plan, readers[node.index]))
    axis = survey.gains[node.range_names[0]].axis
    layers = [survey.layers.get(name) for name in names]
    # A reshape is no node, so the shapes must show that none has mixed the channels with others.
    shape = survey.shapes[node.range_names[0]]
    fits = all(each and (each.axis, each.input_shape) == (axis, shape) for each in layers)
    return names if fits else None


def _names(plan: Plan, indices: list[int]) -> Iterator[str]:
    return (plan.nodes[i].range_names[0] if plan.nodes[i].traced else "" for i in indices)


@torch.no_grad()
def balance(links: Sequence[Link], observer: Observer) -> int:
    """Edits the parameters and the ranges, and returns how many tensors that has evened out."""
    ranges, count = {name: row.clone() for name, row in observer.as_dict().items()}, 0
    for link in links:
        if (sizes := sizes_to_move(link.readers)) is None:
            continue
        for x in (x for x in link.gains[:2] if x is not None):
            x.detach().div_(sizes.to(x).view(-1, *[1] * (x.dim() - 1)))
        for layer in link.readers:
            taps = _taps(layer)
            taps = taps * sizes.view(len(taps), 1, -1, 1)
            layer.weight.detach().copy_(taps.reshape(layer.weight.shape))
        # In proportion, since the range has seen more batches than the channels have.
        channels, row = link.readers[0].inputs, ranges[link.range_name]
        row[:2] *= (_ends(channels, sizes) / _ends(channels, 1)).nan_to_num(1).to(row)
        count += 1
    observer.load(ranges)
    return count
