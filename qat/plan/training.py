"""The passes that compute in float: fake quantization for `train()`, and calibration."""

from typing import Any

import torch
from torch import Tensor

from qat.kernels.fake_quant import UNBOUNDED, fake_quantize, straight_through
from qat.numerics.scales import activation_grid
from qat.ops.base import Call
from qat.ops.clamp import CLAMP
from qat.ops.constants import fake_quantize_constant
from qat.ops.weighted import Weighted, weight_grids
from qat.plan.passes import ModelState, Pass, compute
from qat.plan.ranges import union
from qat.plan.scope import Scope
from qat.plan.sites import Plan, Site, Step


class FakeQuantPass(Pass):
    """Rounds to the grids as they stood when the call began, and notes each output's range.

    So one pass over a tensor does both. Only a plan's first training call looks at a tensor
    twice, to start the ranges that it has none for.
    """

    def __init__(self, state: ModelState, plan: Plan, scope: Scope, strict: bool = False) -> None:
        super().__init__(state, plan, scope, strict)
        self.grids = state.ranges.grids(plan)
        self.unseeded = set() if strict or plan.trained else set(range(len(plan.steps)))
        self.rounds_probabilities = strict or state.rounds_every_output
        self._weight_grids: dict[int, Tensor] = {}
        self._seen: list[tuple[str, tuple[Any, ...], Tensor]] = []

    def observations(self, losers: list[tuple[Any, ...]]) -> dict[str, Tensor]:
        merged: dict[str, Tensor] = {}
        for name, claim, seen in self._seen:
            if claim not in losers:
                merged[name] = union(merged[name], seen) if name in merged else seen
        return merged

    def run_input(self, step: Step, x: Tensor) -> Tensor:
        # A submodule's argument is another step's output, and that step has already observed it.
        return self.round(step, x, observe=step.layer is None) if step.rounds else x

    def run_site(self, site: Site, call: Call) -> Tensor:
        step = site.step
        if site.first and step.layer is not None and step.layer.quantized:
            call = self.round_constants(step, call)
        if not (site.last and step.rounds):
            return compute(call)
        if call.op is CLAMP:
            return self.round(step, call.operands[0], call.settings)
        result = compute(call)
        if call.op.fixed is None or step.fixed is None:
            return self.round(step, result)
        if step.feeds_only_loss and not self.rounds_probabilities:
            return result.clone() if call.inplace else result
        # A fixed range clips nothing, so there is no mask: the function's own output is all that
        # its backward pass needs.
        return straight_through(self.round(step, result.detach()), result)

    def round_constants(self, step: Step, call: Call) -> Call:
        if isinstance(call.op, Weighted):
            weight, bias = call.parameters
            assert weight is not None
            if step.index not in self._weight_grids:
                self._weight_grids[step.index] = self._weight_grid(step, call)
            weight, _ = fake_quantize(weight, self._weight_grids[step.index], axis=0)
            return Call(call.op, call.operands, call.settings, (weight, bias))
        if None not in step.inputs:
            return call
        operands = [
            fake_quantize_constant(x) if source is None else x
            for source, x in zip(step.inputs, call.operands, strict=True)
        ]
        return Call(call.op, tuple(operands), call.settings, (), call.inplace)

    def _weight_grid(self, step: Step, call: Call) -> Tensor:
        assert step.layer is not None
        input_scale = self.grid_of(step.inputs[0])[0].to(call.operands[0].device)
        return weight_grids(step.layer, self.parameters_of(step, call), input_scale)

    def grid_of(self, index: int | None) -> Tensor:
        grid = None if index is None else self.grids[index]
        assert grid is not None
        return grid

    def round(
        self, step: Step, x: Tensor, bounds: tuple[float, float] = UNBOUNDED, observe: bool = True
    ) -> Tensor:
        grid = self.grid_of(step.index).to(x.device)
        if step.index in self.unseeded and step.fixed is None:
            self.unseeded.remove(step.index)
            _, seen = fake_quantize(x.detach(), grid, None, bounds)
            own = activation_grid(seen[0, 0], seen[0, 1]).nan_to_num(0)
            grid = self.grids[step.index] = grid.where(grid[0] > 0, own)
        result, seen = fake_quantize(x, grid, None, bounds)
        if observe and step.observes is not None and not self.is_repeat:
            self._seen.append((step.observes, () if self.claim is None else self.claim.key, seen))
        return result


class FloatPass(FakeQuantPass):
    """Computes what the float model does, and notes each output's range."""

    def __init__(self, state: ModelState, plan: Plan, scope: Scope) -> None:
        super().__init__(state, plan, scope, strict=True)
        self.grids = [None if grid is None else torch.zeros_like(grid) for grid in self.grids]

    def round_constants(self, step: Step, call: Call) -> Call:
        return call
