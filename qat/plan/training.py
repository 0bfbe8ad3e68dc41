"""The pass behind `train()`: fake quantization."""

from typing import Any

import torch
from torch import Tensor

from qat.kernels.fake_quant import UNBOUNDED, fake_quantize, straight_through
from qat.kernels.norm import Normalized, normalize
from qat.kernels.weights import round_rows, serves
from qat.numerics.estimators import range_from_tails, tails
from qat.numerics.scales import Format, weight_limit
from qat.ops.activations import LOG_SOFTMAX
from qat.ops.base import Call
from qat.ops.clamp import CLAMP
from qat.ops.constants import fake_quantize_constant
from qat.ops.embedding import EMBEDDING
from qat.ops.norm import BATCH_NORM
from qat.ops.pointwise import SQRT
from qat.ops.recurrent.cell import scale_kinds
from qat.ops.recurrent.layer import Recurrent
from qat.ops.recurrent.simulation import round_weights, simulate
from qat.ops.shape import REQUANTIZE
from qat.ops.weight_rounding import weight_grids
from qat.ops.weighted import Convolution, Linear, TransposedConvolution, Weighted
from qat.plan.layouts import has_hooks_inside, is_channels_last, is_safe_channels_last
from qat.plan.passes import ModelState, Pass, compute
from qat.plan.ranges import union
from qat.plan.scope import Scope
from qat.plan.sites import Plan, Site, Step


class FakeQuantPass(Pass):
    """Rounds to the grids as they stood when the call began, and notes each output's range.

    So one pass over a tensor does both. Only the first training call to reach a step looks at its
    tensor twice, to start the range if there is none.
    """

    def __init__(self, state: ModelState, plan: Plan, scope: Scope, strict: bool = False) -> None:
        super().__init__(state, plan, scope, strict)
        self.grids = state.ranges.grids(plan)
        unmet = plan.unmet if plan.trained else range(len(plan.steps))
        self.unseeded = {index for index in unmet if not strict}
        self.rounds_probabilities = strict or state.rounds_every_output
        self._learned, estimator = state.ranges.learned, state.config.range_estimator
        self.takes_tails = estimator in ("percentile", "mse") and not (
            strict or state.ranges_frozen
        )
        self.tails: list[tuple[str, Tensor, int]] = []  # kept in calibration only
        self._weight_grids: dict[int, Tensor] = {}
        self.may_rearrange = not (
            torch.compiler.is_compiling()
            or plan.leaks
            or has_hooks_inside(state.modules, scope.path)
        )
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

    def run_site(self, site: Site, call: Call) -> Any:
        step = site.step
        if isinstance(call.op, (Convolution, TransposedConvolution)):
            call = call._replace(operands=(self._channels_last(call),))
        if step.rounds and not self.matcher.strict and call.op in (BATCH_NORM, CLAMP):
            fused = self._run_fused(site, call)
            if fused is not None:
                return fused
        if site.first and step.layer is not None and step.layer.quantized:
            if isinstance(call.op, Recurrent):
                return self.run_recurrent(step, call)
            call = self.round_constants(step, call)
            for index, values in zip(step.inner, call.op.inner_values(call), strict=True):
                self._note(self.plan.steps[index], _range_of([values]))
        if not (site.last and step.rounds):
            return compute(call)
        if call.op is CLAMP:
            return self.round(step, self._unshared(call.operands[0]), call.settings)
        if call.op is REQUANTIZE:
            return self.round(step, self._unshared(call.operands[0]))
        result = compute(call)
        if isinstance(result, tuple):
            return self.round(step, result[0]), *result[1:]
        if call.op is EMBEDDING and (table := call.parameters[0]) is not None:
            # The range covers rows that this batch lacks, too.
            self.round(step, table.detach(), may_clip=False)
            return self.round(step, result, observe=False)
        if call.op.fixed is None:
            return self.round(step, result)
        if step.feeds_only_loss and not self.rounds_probabilities:
            if step.fixed is None:
                self.round(step, result.detach())
            return result.clone() if call.inplace else result
        if step.fixed is None or call.op is LOG_SOFTMAX:
            return self.round(step, result)
        # A fixed range clips nothing, so there is no mask: the function's own output is all that
        # its backward pass needs.
        return straight_through(self.round(step, result.detach()), result)

    def _channels_last(self, call: Call) -> Tensor:
        x, weight = call.operands[0], call.parameters[0]
        assert weight is not None
        if x.is_cpu and not is_safe_channels_last(weight.shape, call.settings[0]):
            # With one channel, `contiguous` would keep strides that PyTorch reads as channels-last.
            return x.clone(memory_format=torch.contiguous_format) if self.rearranged else x
        is_plain = isinstance(call.op, Convolution) and x.dim() == weight.dim() == 4
        if not (self.may_rearrange and is_plain):
            return x
        self.rearranged |= not (is_channels_last(x) or is_channels_last(weight))  # by the user
        return x.to(memory_format=torch.channels_last)

    def _run_fused(self, site: Site, call: Call) -> Tensor | None:
        """A batch norm with the clamp and the rounding after it, where one kernel has all three."""
        step, x = site.step, call.operands[0]
        if call.op is CLAMP:
            promise = self.deferred.promise_of(x)
            if promise is None or promise.payload is None:
                return None
            if site.last:
                with torch.set_grad_enabled(torch.is_grad_enabled() and x.requires_grad):
                    return self._round_norm(step, promise.payload, call.settings)
            self.deferred.settle(None, x)
            return None
        if (norm := normalize(x, call.parameters, *call.settings)) is None:
            return None
        # A first call shows who else reads the norm's result, in ways that a placeholder may miss.
        if step.index in self.unseeded or self._learned or self.takes_tails or self.checkpointed:
            result = norm.rounded()[0]
            if site.last:
                return self.round(step, result)
            return self.deferred.watch(result, step.index)
        if site.last:
            return self._round_norm(step, norm, UNBOUNDED)
        if step.index in self.plan.looked_at:
            return norm.rounded()[0]
        return self.deferred.watch(norm.placeholder(), step.index, lambda: norm.rounded()[0], norm)

    def _round_norm(self, step: Step, norm: Normalized, bounds: tuple[float, float]) -> Tensor:
        result, seen = norm.rounded(self.grid_of(step.index), bounds)
        self._note(step, seen)
        return result

    def run_recurrent(self, step: Step, call: Call) -> tuple[Tensor, ...]:
        assert step.layer is not None
        parts = self.parts_of(step)
        if step.index in self.unseeded:
            with torch.no_grad():
                _, values = simulate(call)
            for name, part in parts.items():
                self._seed(part, _range_of(values[name]))
        grids = {name: self.grid_of(part.index) for name, part in parts.items()}
        x_grid, handle = self.grid_of(step.inputs[0]), self._handle(step.weights_name)
        call = round_weights(step.layer, call, x_grid, grids["hidden"], handle)
        results, values = simulate(call, step.layer, grids)
        self.note_parts(step, values)
        return results

    def parts_of(self, step: Step) -> dict[str, Step]:
        assert step.layer is not None
        parts = [step, *(self.plan.steps[index] for index in step.inner)]
        return dict(zip(scale_kinds(step.layer), parts, strict=True))

    def note_parts(self, step: Step, values: dict[str, list[Tensor]]) -> None:
        for name, part in self.parts_of(step).items():
            if part.observes is not None:
                self._note(part, _range_of(values[name]))

    def round_constants(self, step: Step, call: Call) -> Call:
        if isinstance(call.op, Weighted):
            weight, bias = call.parameters
            if (rounded := self._round_weights_at_once(step, call)) is not None:
                return Call(call.op, call.operands, call.settings, (rounded, bias))
            assert weight is not None
            if step.index not in self._weight_grids:
                self._weight_grids[step.index] = self._weight_grid(step, call)
            grids, handle = (
                self._weight_grids[step.index],
                self._handle(step.weights_name),
            )
            weight, _ = fake_quantize(weight, grids, call.op.weight_axis, log_scale=handle)
            return Call(call.op, call.operands, call.settings, (weight, bias))
        if call.op.is_singular:
            return self._off_zero(step, call)
        if None not in step.inputs or step.is_integer:
            return call
        operands = [
            fake_quantize_constant(x, step.bits) if source is None else x
            for source, x in zip(step.inputs, call.operands, strict=True)
        ]
        return Call(call.op, tuple(operands), call.settings, (), call.inplace)

    def _round_weights_at_once(self, step: Step, call: Call) -> Tensor | None:
        layer, parameters = step.layer, self.parameters_of(step, call)
        assert layer is not None
        is_plain = layer.per_channel and not layer.clips_weights
        if not (is_plain and isinstance(call.op, (Convolution, Linear)) and serves(parameters)):
            return None
        if step.index not in self._weight_grids:
            assert parameters[0] is not None
            self._weight_grids[step.index] = torch.full(
                parameters[0].shape[:1], torch.nan, dtype=torch.float32, device="cpu"
            )
        input_step = self.grid_of(step.inputs[0]).tolist()[0] * 2 ** (layer.bits - 8)
        options = weight_limit(layer.weight_bits), self._weight_grids[step.index]
        return round_rows(parameters, layer.norm_eps, input_step, *options, self.may_rearrange)

    def _off_zero(self, step: Step, call: Call) -> Call:
        """What rounding has made zero is moved off it: for a root, by far less than a step."""
        if step.inputs[-1] is None:
            return call
        *others, x = call.operands
        nudge = self.grid_of(step.inputs[-1])[0].to(x.device) * (2**-10 if call.op is SQRT else 0.5)
        return call._replace(operands=(*others, x + (nudge * (x == 0)).to(x.dtype)))

    def _weight_grid(self, step: Step, call: Call) -> Tensor:
        assert step.layer is not None
        assert isinstance(call.op, Weighted)
        input_scale = self.grid_of(step.inputs[0])[0].to(call.operands[0].device)
        return weight_grids(
            step.layer, self.parameters_of(step, call), input_scale, call.op.weight_axis, call.extra
        )

    def grid_of(self, index: int | None) -> Tensor:
        grid = None if index is None else self.grids[index]
        assert grid is not None
        return grid

    def round(
        self,
        step: Step,
        x: Tensor,
        bounds: tuple[float, float] = UNBOUNDED,
        observe: bool = True,
        may_clip: bool = True,
    ) -> Tensor:
        if step.index in self.unseeded:
            self._seed(step, fake_quantize(x.detach(), x.new_zeros(3).float(), None, bounds)[1])
        is_plain = step.format is Format.INT8 and bool(step.ranges)
        handle = self._handle(step.ranges[0]) if is_plain and may_clip else None
        result, seen = fake_quantize(x, self.grid_of(step.index).to(x.device), None, bounds, handle)
        if observe and step.observes is not None and not self.is_repeat:
            if self.takes_tails and is_plain and may_clip and x.numel():
                seen = self._from_tails(step.observes, tails(x, bounds), x.numel(), seen)
            self._note(step, seen)
        return result

    def _from_tails(self, name: str, reach: Tensor, count: int, extremes: Tensor) -> Tensor:
        if self.matcher.strict:
            self.tails.append((name, reach, count))
            return extremes
        found = range_from_tails(self.state.config.range_estimator, reach, count)
        return found.where(extremes.isfinite(), extremes)

    def _handle(self, name: str | None) -> Tensor | None:
        return None if self._learned is None else self._learned.handle(name)

    def _unshared(self, x: Tensor) -> Tensor:
        """A learned step's gradient reads `x`, which the model is free to overwrite."""
        return x.clone() if self._learned and torch.is_grad_enabled() else x

    def _seed(self, step: Step, seen: Tensor) -> None:
        self.unseeded.discard(step.index)
        grid = self.grid_of(step.index).to(seen.device)
        own = step.format.grid(seen[0, 0], seen[0, 1]).where(seen.isfinite().all(), 0)
        self.grids[step.index] = grid.where(grid[0] > 0, own)

    def _note(self, step: Step, seen: Tensor) -> None:
        if step.observes is not None and not self.is_repeat:
            self._seen.append((step.observes, () if self.claim is None else self.claim.key, seen))


def _range_of(values: list[Tensor]) -> Tensor:
    extremes = torch.stack([end for x in values if x.numel() for end in x.detach().aminmax()])
    return torch.stack(extremes.aminmax())[None].float()
