"""The pass behind calibration, a delayed start, and comparisons with float."""

import torch
from torch import Tensor

from qat.ops.base import Call
from qat.ops.recurrent.simulation import simulate
from qat.plan.passes import ModelState
from qat.plan.scope import Scope
from qat.plan.sites import Plan, Step
from qat.plan.training import FakeQuantPass


class FloatPass(FakeQuantPass):
    """Computes what the float model does, and notes each output's range."""

    def __init__(self, state: ModelState, plan: Plan, scope: Scope, strict: bool = True) -> None:
        super().__init__(state, plan, scope, strict)
        self.unseeded, self._learned = set(), None
        self.takes_tails = state.config.range_estimator in ("percentile", "mse")
        self.grids = [None if grid is None else torch.zeros_like(grid) for grid in self.grids]

    def round_constants(self, step: Step, call: Call) -> Call:
        return call

    def run_recurrent(self, step: Step, call: Call) -> tuple[Tensor, ...]:
        results, values = simulate(call)
        self.note_parts(step, values)
        return results
