"""How much each int8 tensor's rounding adds to the outputs' noise, all from one backward pass.

To first order, rounding errors `e` move a random projection of the outputs by the sum of `g * e`,
where `g` is that projection's gradient. The square of that is the noise that they cause.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from qat.checks.isolation import isolated
from qat.core.op import Call
from qat.execute.mode import Mode, Model
from qat.graph.plan import CallSite, Plan, PlanNode
from qat.kernels.fake_quant import fake_quantize
from qat.tuning.sample import Sample


@dataclass
class Channels:
    """Each channel's extremes and mean square."""

    least: Tensor
    greatest: Tensor
    power: Tensor

    @property
    def max_abs(self) -> Tensor:
        return self.greatest.maximum(-self.least)


@dataclass
class Survey:
    """By the name of each node's first range."""

    plans: dict[int, Plan] = field(default_factory=dict)
    noise: Counter[str] = field(default_factory=Counter)  # as a share of the outputs' energy
    inputs: dict[str, Channels] = field(default_factory=dict)  # of layers that can be equalized
    outputs: dict[str, Channels] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)


class _Surveying(Mode):
    """With an `anchor`, every rounded tensor depends on it, and notes what its gradient shows."""

    def __init__(self, model: Model, plan: Plan, survey: Survey, anchor: Tensor | None) -> None:
        super().__init__(model, plan)
        self.survey, self.anchor = survey, anchor
        self.qparams = model.observer.calculate_qparams(plan.nodes)

    def run_input(self, node: PlanNode, x: Tensor) -> Tensor:
        return self._probed(node, x.clone())

    def run_site(self, site: CallSite, call: Call) -> Any:
        node, y = site.node, call.op.compute_safely(call)
        if site.first and node.traced and node.spec and can_equalize(node):
            name, axis = node.range_names[0], call.op.rescalable_axis(node.spec, y.dim())
            assert axis is not None
            assert call.parameters[0] is not None
            self.survey.weights[name] = call.parameters[0].detach()
            _add(self.survey.inputs, name, call.operands[0], axis)
            _add(self.survey.outputs, name, y, axis)
        return self._probed(node, y) if site.last and isinstance(y, Tensor) else y

    def _probed(self, node: PlanNode, y: Tensor) -> Tensor:
        qparams = self.qparams[node.index]
        is_rounded = node.traced and node.rounds and node.bits == 8 and y.is_floating_point()
        if self.anchor is None or qparams is None or not is_rounded:
            return y
        real = y.detach()
        error = (fake_quantize(real, qparams.to(y.device))[0] - real).nan_to_num(0, 0, 0)

        def note(gradient: Tensor) -> None:
            moves = (gradient * error).nan_to_num(0, 0, 0).float()
            # The first term holds for independent errors. The second is noisy, but sees a bias.
            noise = float(moves.square().sum() + moves.sum().square()) / 2
            self.survey.noise[node.range_names[0]] += noise  # type: ignore[assignment]

        y = y + self.anchor.to(y)
        y.register_hook(note)
        return y


def can_equalize(node: PlanNode) -> bool:
    """A layer with a batch norm stays as it is, since gains would keep that from being folded."""
    spec = node.spec
    if spec is None or not spec.quantized or spec.norm_eps is not None:
        return False
    return spec.bits == 8 and spec.op.equalized(spec, (), ()) is not None


def _add(found: dict[str, Channels], name: str, x: Tensor, axis: int) -> None:
    rows = x.detach().float().movedim(axis, -1).reshape(-1, x.shape[axis]).nan_to_num(0, 0, 0)
    new = Channels(rows.amin(0), rows.amax(0), rows.square().mean(0))
    old = found.setdefault(name, new)
    old.least, old.greatest = old.least.minimum(new.least), old.greatest.maximum(new.greatest)
    old.power = old.power.lerp(new.power, 0.25)


def take_survey(sample: Sample, tick: Callable[[], Any]) -> Survey:
    prepared, survey, judged = sample.prepared, Survey(), len(list(sample.judged()))
    generator = torch.Generator().manual_seed(0)
    for index, batch in enumerate(sample.batches()):
        with isolated(prepared), prepared.as_in_a_file(), torch.set_grad_enabled(index < judged):
            plan = sample.plan(batch)
            survey.plans[id(plan)] = plan
            anchor = torch.zeros((), requires_grad=True) if index < judged else None
            results = sample.run(_Surveying(prepared, plan, survey, anchor), batch).values()
            if ends := [y.float().nan_to_num(0, 0, 0) for y in results if y.requires_grad]:
                assert anchor is not None
                probes = [
                    torch.randn(y.shape, generator=generator, device="cpu").to(y)
                    / (y.detach().norm().clamp(min=1e-30) * judged**0.5)
                    for y in ends
                ]
                torch.autograd.grad(ends, anchor, probes, allow_unused=True)
        tick()
    return survey
