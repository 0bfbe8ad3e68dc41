"""How much each tensor's rounding adds to the outputs' noise, all from one backward pass.

To first order, rounding errors `e` move a random projection of the outputs by the sum of `g * e`,
where `g` is that projection's gradient. The square of that is the noise that they cause.
"""

import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from qat.checks.isolation import isolated
from qat.checks.judging import has_narrow_weights
from qat.core.op import Call, ChannelGains
from qat.execute.mode import Mode, Model
from qat.execute.widening import widen
from qat.graph.plan import CallSite, Plan, PlanNode
from qat.kernels.fake_quant import fake_quantize
from qat.numerics.scales import weight_limit
from qat.tuning.sample import Sample, even_loudness
from qat.tuning.saved import is_parameter


@dataclass
class Channels:
    """Each channel's extremes and mean square."""

    least: Tensor
    greatest: Tensor
    power: Tensor
    count: int  # of the values that each has had

    @property
    def max_abs(self) -> Tensor:
        return self.greatest.maximum(-self.least)

    def include(self, other: Self) -> None:
        self.least, self.greatest = (
            self.least.minimum(other.least),
            self.greatest.maximum(other.greatest),
        )
        self.power = self.power.lerp(other.power, 0.25)
        self.count += other.count


@dataclass
class Layer:
    """A convolution or a dense layer."""

    node: PlanNode
    weight: Tensor
    axis: int  # of the channels
    input_shape: torch.Size
    inputs: Channels
    outputs: Channels


@dataclass
class Survey:
    """By the name of each node's first range. Noise is a share of the outputs' energy."""

    plans: dict[int, Plan] = field(default_factory=dict)
    noise: Counter[str] = field(default_factory=Counter)  # of int8 results
    weight_noise: Counter[str] = field(default_factory=Counter)  # of int4 weights
    weight_counts: dict[str, int] = field(default_factory=dict)
    layers: dict[str, Layer] = field(default_factory=dict)
    gains: dict[str, ChannelGains] = field(default_factory=dict)
    shapes: dict[str, torch.Size] = field(default_factory=dict)  # of results that have gains
    parameters: dict[str, list[Tensor]] = field(default_factory=dict)


class _Surveying(Mode):
    """With an `anchor`, every rounded tensor depends on it, and notes what its gradient shows."""

    def __init__(self, model: Model, plan: Plan, survey: Survey, anchor: Tensor | None) -> None:
        super().__init__(model, plan)
        self.survey, self.anchor = survey, anchor
        # Each watched tensor's noise over its own energy, until a gradient tells better.
        self.unreached: dict[object, tuple[Counter[str], str, Tensor]] = {}
        self.qparams = model.observer.calculate_qparams(plan.nodes)

    def run_input(self, node: PlanNode, x: Tensor) -> Tensor:
        return self._probed(node, x.clone())

    def run_site(self, site: CallSite, call: Call) -> Any:
        node, y = site.node, call.op.compute_safely(call)
        if site.first and node.traced:
            widen(self.qparams, node, call)
            y = self._noted(node, call, y)
        return self._probed(node, y) if site.last and isinstance(y, Tensor) else y

    def _noted(self, node: PlanNode, call: Call, y: Any) -> Any:
        survey, name, parameters = self.survey, node.range_names[0], self.parameters(node, call)
        survey.parameters[name] = [x for x in (*parameters, *call.operands) if is_parameter(x)]
        if not (node.spec and node.is_quantized and isinstance(y, Tensor)):
            return y
        if gains := call.op.channel_gains(node.spec, parameters, y.dim()):
            survey.gains[name] = gains
            survey.shapes.setdefault(name, y.shape)
        for weight, _, _, axis, _ in call.op.products(call, y):
            if axis is not None:
                x = call.operands[0]
                new = Layer(node, weight, axis, x.shape, _channels(x, axis), _channels(y, axis))
                if (layer := survey.layers.setdefault(name, new)) is not new:
                    layer.inputs.include(new.inputs)
                    layer.outputs.include(new.outputs)
        if self.anchor is not None and has_narrow_weights(node):
            with torch.no_grad():
                rounded = _int4(call.parameters[0])
                error = (
                    call.op.compute(call._replace(parameters=(rounded, *call.parameters[1:]))) - y
                )
            survey.weight_counts[name] = rounded.numel()
            return self._watched(y, error, survey.weight_noise, name)
        return y

    def _probed(self, node: PlanNode, y: Tensor) -> Tensor:
        qparams = self.qparams[node.index]
        is_rounded = node.traced and node.rounds and node.bits == 8 and y.is_floating_point()
        if self.anchor is None or qparams is None or not is_rounded:
            return y
        error = fake_quantize(y.detach(), qparams.to(y.device))[0] - y.detach()
        return self._watched(y, error, self.survey.noise, node.range_names[0])

    def _watched(self, y: Tensor, error: Tensor, noises: Counter[str], name: str) -> Tensor:
        def note(gradient: Tensor) -> None:
            moves = (gradient * error).nan_to_num(0, 0, 0).float()
            # The first term holds for independent errors. The second is noisy, but sees a bias.
            noise = float(moves.square().sum() + moves.sum().square()) / 2
            noises[name] += noise  # type: ignore[assignment]
            self.unreached.pop(key, None)

        assert self.anchor is not None
        key, own = object(), error.float().norm() / y.detach().float().norm()
        self.unreached[key] = noises, name, own.square().nan_to_num(0, 0, 0)
        if (y := y + self.anchor.to(y)).requires_grad:
            y.register_hook(note)
        return y


def _int4(weight: Tensor | None) -> Tensor:
    assert weight is not None
    rows = weight.flatten(1)
    steps = rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / weight_limit(4)
    return ((rows / steps).round() * steps).view(weight.shape)


def _channels(x: Tensor, axis: int) -> Channels:
    rows = x.detach().float().movedim(axis, -1).reshape(-1, x.shape[axis]).nan_to_num(0, 0, 0)
    return Channels(rows.amin(0), rows.amax(0), rows.square().mean(0), len(rows))


def take_survey(sample: Sample, tick: Callable[[], Any]) -> Survey:
    prepared, survey, judged = sample.prepared, Survey(), len(list(sample.judged()))
    generator = torch.Generator().manual_seed(0)
    for index, batch in enumerate(sample.batches()):
        with isolated(prepared), prepared.as_in_a_file(), torch.set_grad_enabled(index < judged):
            plan = sample.plan(batch)
            survey.plans[id(plan)] = plan
            anchor = torch.zeros((), requires_grad=True) if index < judged else None
            mode = _Surveying(prepared, plan, survey, anchor)
            results = sample.run(mode, batch).values()
            if ends := [y.float().nan_to_num(0, 0, 0) for y in results if y.requires_grad]:
                assert anchor is not None
                ends = [y * even_loudness(y) for y in ends]
                probes = [
                    torch.randn(y.shape, generator=generator, device="cpu").to(y)
                    / (y.detach().norm().clamp(min=1e-30) * judged**0.5)
                    for y in ends
                ]
                # A model that is only for inference may overwrite what autograd has saved.
                with contextlib.suppress(RuntimeError):
                    torch.autograd.grad(ends, anchor, probes, allow_unused=True)
        for noises, name, own in mode.unreached.values():  # as under `no_grad`
            noises[name] += float(own) / judged  # type: ignore[assignment]
        tick()
    return survey
