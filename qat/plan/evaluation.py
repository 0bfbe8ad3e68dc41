"""The pass behind `eval()`: every layer's output is what the runtime's integer ops give."""

from typing import Any

import torch
from torch import Tensor

from qat.kernels.fake_quant import straight_through
from qat.ops.base import Call, Movement
from qat.ops.exact import run_layer
from qat.ops.recurrent.exact import run_recurrent
from qat.ops.recurrent.layer import FINAL_STATE, Recurrent
from qat.plan.passes import ModelState
from qat.plan.scope import Scope
from qat.plan.sites import Plan, Site, Step
from qat.plan.training import FakeQuantPass


class ExactPass(FakeQuantPass):
    """Fake quantization runs alongside the integers.

    It supplies the gradient, carries NaN, and gives hooks the values between a convolution, its
    batch norm and its activation, which the file never computes.
    """

    def __init__(self, state: ModelState, plan: Plan, scope: Scope) -> None:
        super().__init__(state, plan, scope, strict=True)
        self.exact: dict[int, Tensor] = {}

    def run_input(self, step: Step, x: Tensor) -> Tensor:
        approximate = super().run_input(step, x)
        if not (step.rounds and step.bits == 8 and self.state.config.target == "xnnpack"):
            return approximate
        # Its QUANTIZE multiplies by the reciprocal, and sends ties to even.
        scale, lowest, highest = self.grid_of(step.index).to(x.device)
        levels = (x.detach().float() * scale.reciprocal()).round().clamp(lowest, highest)
        return _in_place_of(approximate, levels * scale)

    def run_site(self, site: Site, call: Call) -> Any:
        step = site.step
        moves = isinstance(call.op, Movement) and call.op is not FINAL_STATE
        if moves and step.layer is not None and step.layer.quantized and step.inputs[0] is not None:
            self.grids[step.index] = self.grids[step.inputs[0]]
        approximate = super().run_site(site, call)
        if isinstance(call.op, Recurrent):
            return approximate
        if site.first and step.encoded_layer:
            self.exact[step.index] = self._run_integers(step, call, approximate)
        if not site.last or step.index not in self.exact:
            return approximate
        exact = self.exact[step.index] if self.checkpointed else self.exact.pop(step.index)
        return _in_place_of(approximate, exact)

    def run_recurrent(self, step: Step, call: Call) -> tuple[Tensor, ...]:
        approximate = super().run_recurrent(step, call)
        return tuple(map(_in_place_of, approximate, self.exact_recurrent(step, call)))

    def exact_recurrent(self, step: Step, call: Call) -> list[Tensor]:
        return run_recurrent(
            step.encoded_layer,
            [operand.detach() for operand in call.operands],
            [None if source is None else self.grids[source] for source in step.inputs],
            [None if p is None else p.detach() for p in call.parameters],
            [self.grid_of(part.index) for part in self.parts_of(step).values()],
            call.extra,
        )

    def _run_integers(self, step: Step, call: Call, like: Tensor) -> Tensor:
        # Lowering may widen the output's scale, and later steps must read it at that scale.
        exact, self.grids[step.index] = run_layer(
            step.encoded_layer,
            like.detach(),
            [operand.detach() for operand in call.operands],
            [None if source is None else self.grids[source] for source in step.inputs],
            [None if p is None else p.detach() for p in self.parameters_of(step, call)],
            self.grid_of(step.index),
            [self.grid_of(index) for index in step.inner],
            None if call.extra is None else call.extra.detach(),
        )
        return exact


def _in_place_of(approximate: Tensor, exact: Tensor) -> Tensor:
    exact = exact.view(approximate.shape).masked_fill(approximate.isnan(), torch.nan)
    if not torch.is_autocast_enabled(approximate.device.type):
        exact = exact.to(approximate.dtype)
    return straight_through(exact, approximate)
