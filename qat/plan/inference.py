"""`eval()` with no gradients: the integer ops alone, with nothing in float beside them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qat.kernels.memory import placeholder
from qat.ops.base import Call
from qat.ops.constants import NonFiniteConstant
from qat.ops.exact import Program
from qat.ops.masking import MASK
from qat.ops.recurrent.layer import Recurrent
from qat.ops.weighted import Weighted
from qat.plan.evaluation import ExactPass
from qat.plan.passes import ModelState, compute
from qat.plan.scope import Scope
from qat.plan.sites import Plan, Site, Step


class InferencePass(ExactPass):
    """A layer that meets NaN, or anything else unusual, is left to `ExactPass`."""

    def __init__(self, state: ModelState, plan: Plan, scope: Scope) -> None:
        super().__init__(state, plan, scope)
        self.direct: set[int] = set()  # the steps that have run on integers alone

    def run_site(self, site: Site, call: Call) -> Any:
        inner: Any
        step, x = site.step, call.operands[0]
        if site.first:
            found = self._run_program(step, call)
            if found is None:
                self.direct.discard(step.index)
                return super().run_site(site, call)
            self.exact[step.index], inner = found
        elif promise := self.deferred.promise_of(x):
            inner = functools.partial(_on_result_of, promise.compute, call._replace(operands=()))
        elif site.last and step.index in self.direct:
            inner = None
        else:
            return super().run_site(site, call)
        if site.last:
            result = self.exact.pop(step.index)
            return self._laid_out(result if site.first else result.reshape(x.shape), x)
        if not self.may_rearrange:  # a hook may read it in a way that we cannot see
            return inner()
        if not (isinstance(call.op, Weighted) or self.deferred.promise_of(x)):
            return inner()  # it is cheap, and its operands may yet be overwritten
        like = self.exact[step.index] if site.first else x
        return self.deferred.watch(placeholder(like), step.index, inner)

    def run_recurrent(self, step: Step, call: Call) -> tuple[Tensor, ...]:
        if torch.is_grad_enabled() or not all(x.isfinite().all() for x in call.operands):
            return super().run_recurrent(step, call)
        return tuple(self.exact_recurrent(step, call))

    def _run_program(self, step: Step, call: Call) -> tuple[Tensor, Callable[[], Tensor]] | None:
        """The layer's result, and a way to compute that of its first op."""
        layer, operands = step.layer, call.operands
        if not (layer and step.encoded_layer) or isinstance(call.op, Recurrent):
            return None
        if torch.is_grad_enabled():  # as when a checkpoint runs the call again
            return None
        if step.is_integer or call.op is MASK or not all(x.numel() for x in operands):
            return None
        grids = [None if index is None else self.grids[index] for index in step.inputs]
        sources = tuple(None if grid is None else tuple(grid.tolist()) for grid in grids)
        output, *inner = (tuple(self.grid_of(i).tolist()) for i in (step.index, *step.inner))
        parameters = self.parameters_of(step, call)
        fixed = [x for x, index in zip(operands, step.inputs, strict=True) if index is None]
        shapes = tuple((x.shape, x.device) for x in operands)
        arguments = layer, operands, sources, parameters, output, inner, call.extra
        try:
            program = self.state.programs.get(
                step.index,
                (layer, shapes, sources, output, *inner),
                [*fixed, *parameters, call.extra],
                functools.partial(Program, *arguments, tabulates=True),
            )
        except NonFiniteConstant:
            return None
        if (inputs := program.integers(operands)) is None:
            return None
        if program.result.grid != output:  # lowering has widened it
            self.grids[step.index] = self.grid_of(step.index).new_tensor(program.result.grid)
        self.direct.add(step.index)
        source, weighted = program.sources[0], call._replace(operands=())

        def first_op() -> Tensor:
            assert source is not None
            x = source.dequantize(inputs[0]).to(shapes[0][1])
            return compute(self.round_constants(step, weighted._replace(operands=(x,))))

        if isinstance(call.op, Weighted):
            self.rearranged |= self.may_rearrange and operands[0].dim() > 2
            return program(inputs), first_op
        return program(inputs), lambda: compute(self.round_constants(step, call))

    def _laid_out(self, result: Tensor, operand: Tensor) -> Tensor:
        result = result.to(operand.device).detach()
        if result.is_contiguous() or result.stride() == operand.stride():
            return result
        self.rearranged |= self.may_rearrange
        return result if self.may_rearrange else result.contiguous()


def _on_result_of(before: Any, call: Call) -> Tensor:
    return compute(call._replace(operands=(before(),)))
