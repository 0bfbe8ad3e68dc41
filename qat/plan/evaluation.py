"""The pass behind `eval()`: every layer's output is what the runtime's integer ops give."""

import torch
from torch import Tensor

from qat.kernels.fake_quant import straight_through
from qat.ops.base import Call
from qat.ops.exact import run_layer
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
        self._exact: dict[int, Tensor] = {}

    def run_site(self, site: Site, call: Call) -> Tensor:
        step = site.step
        approximate = super().run_site(site, call)
        if site.first and step.encoded_layer:
            self._exact[step.index] = self._run_integers(step, call, approximate)
        if not site.last or step.index not in self._exact:
            return approximate
        exact = self._exact[step.index] if self.checkpointed else self._exact.pop(step.index)
        exact = exact.view(approximate.shape).masked_fill(approximate.isnan(), torch.nan)
        if not torch.is_autocast_enabled(approximate.device.type):
            exact = exact.to(approximate.dtype)
        return straight_through(exact, approximate)

    def _run_integers(self, step: Step, call: Call, like: Tensor) -> Tensor:
        # Lowering may widen the output's scale, and later steps must read it at that scale.
        exact, self.grids[step.index] = run_layer(
            step.encoded_layer,
            like.detach(),
            [operand.detach() for operand in call.operands],
            [None if source is None else self.grids[source] for source in step.inputs],
            [None if p is None else p.detach() for p in self.parameters_of(step, call)],
            self.grid_of(step.index),
        )
        return exact
