"""`eval()` with no gradients: the integer ops alone, with nothing in float beside them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qat.core.constants import NonFiniteConstant
from qat.core.op import Call, Movement, Program, UnsupportedOp
from qat.core.program import make_job, make_program
from qat.core.registry import SPELLINGS, parse
from qat.execute.lazy import LazyTensors
from qat.execute.mode import FastPath
from qat.execute.modes.integer import IntegerMode
from qat.execute.opaque import dynamic_tensors
from qat.fastpaths.channels_last import ChannelsLast
from qat.fastpaths.program_cache import ProgramCache
from qat.fastpaths.readback import Readback
from qat.graph.plan import CallSite, PlanNode
from qat.intercept.pytrees import tensors_in
from qat.intercept.tags import READS_METADATA
from qat.kernels.memory import placeholder
from qat.numerics.scales import QuantParams
from qat.ops.weighted import Weighted


class IntegerOnly(FastPath):
    """A node that meets NaN, or anything else unusual, is left to the mode."""

    def __init__(self, mode: IntegerMode, layout: ChannelsLast, programs: ProgramCache) -> None:
        self.mode, self.layout, self.programs = mode, layout, programs
        self._results: dict[int, Tensor] = {}  # of the nodes whose last op is still to come
        self._known = Readback()

    def run(self, site: CallSite, call: Call, lazy: LazyTensors) -> Any:
        node, x = site.node, call.operands[0]
        if node.spec and node.spec.is_rescaled:
            return self._run_rescaled(site, call, lazy) if site.last else None
        if site.first:
            result = self._run_first(site, call, lazy)
            if call.inplace and node.inputs[0] is None:
                self._known.distrust([x])
            return result
        if node.index not in self._results:
            return None
        if site.last:
            return self._laid_out(self._results.pop(node.index).reshape(x.shape), x)
        if (before := lazy.get(x)) is None:
            return None
        compute = functools.partial(_on_result_of, before.compute, call._replace(operands=()))
        return lazy.watch(placeholder(x), node.index, compute)

    def _run_rescaled(self, site: CallSite, call: Call, lazy: LazyTensors) -> Tensor | None:
        layer = self.mode.rescalings.to_lower(site, call)
        if layer is None or (result := self._run_first(site, layer, lazy)) is None:
            return None
        self.mode.rescalings.release(site)
        return result.reshape(torch.broadcast_shapes(*(x.shape for x in call.operands)))

    def before_other(self, function: Any, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, ...]:
        is_watched = self._known.is_read and function not in READS_METADATA
        if is_watched and not _only_reads(function, args, kwargs):
            self._known.distrust(tensors_in((args, kwargs)))
        return args

    def _are_finite(self, node: PlanNode, call: Call) -> list[bool]:
        """For each operand, whether it is known to be. On the CPU it costs nothing to look."""
        known = self._known
        if known.is_read or call.operands[0].is_cpu or not node.program_key:
            return [index in known.finite for index in node.inputs]
        rows = (row for row in self.mode.qparams if row is not None)
        return known.read(rows, self.programs.pairs(), call.operands)

    def _run_first(self, site: CallSite, call: Call, lazy: LazyTensors) -> Any:
        node, x, known = site.node, call.operands[0], self._known
        self._results.pop(node.index, None)
        known.finite.discard(node.index)
        are_finite = self._are_finite(node, call)
        if isinstance(node.op, Movement) and are_finite[0]:
            known.finite.add(node.index)
        program = self._program(node, call)
        if program is None or (inputs := program.integers(call.operands, are_finite)) is None:
            return None
        if known.is_read:
            known.finite.update(i for i in (*node.inputs, node.index) if i is not None)
        qparams = self.mode.fake_quant.qparams_of(node.index)
        if program.output.row != known.row(qparams):  # lowering has widened it
            self.mode.qparams[node.index] = known.new_row(program.output.row, qparams.device)
        result, *states = program(inputs)
        if isinstance(call.op, Weighted):
            self.layout.is_used |= self.layout.is_allowed and x.dim() > 2
        if states:
            return tuple(each.to(x.device).contiguous() for each in (result, *states))
        if site.last:
            return self._laid_out(result, x)

        self._results[node.index] = result
        if not (self.layout.is_allowed and isinstance(call.op, Weighted)):
            # A hook may read it unseen. Or it is cheap, and its operands may yet be overwritten.
            return self._in_float(node, call)
        compute = self._from_integers(node, call._replace(operands=()), inputs[0], x.device)
        return lazy.watch(placeholder(result), node.index, compute)

    def _program(self, node: PlanNode, call: Call) -> Program | None:
        mode, spec, operands = self.mode, node.spec, call.operands
        if spec is None or not node.program_key or call.op.is_mask:
            return None
        if call.op.data_operands(call.settings) is not None:  # the rest are built into it
            return None
        # Gradients are on when activation checkpointing runs the call again.
        if torch.is_grad_enabled() or not all(x.numel() for x in operands):
            return None
        indices = *node.inputs, node.index, *(index for _, index in node.inner)
        found = (None if index is None else mode.qparams[index] for index in indices)
        rows = tuple(None if row is None else self._known.row(row) for row in found)
        parameters, weight_state = mode.parameters(node, call), mode.weight_state(node)

        def make() -> Program:
            qparams = [None if row is None else QuantParams.from_row(row) for row in rows]
            job = make_job(spec, call.settings, parameters, qparams[len(operands) :], weight_state)
            return make_program(job, operands, qparams[: len(operands)], is_reused=True)

        key = node.program_key, rows, tuple((x.shape, x.device) for x in operands)
        constants = [x for x, index in zip(operands, node.inputs, strict=True) if index is None]
        if call.op.is_stateful:  # its program takes the initial states anew at each call
            constants = []
        tensors = [*constants, *parameters, *dynamic_tensors(call), weight_state]
        try:
            return self.programs.get(node.index, key, tensors, make, self._known.is_unchanged)
        except NonFiniteConstant:
            return None

    def _in_float(self, node: PlanNode, call: Call) -> Tensor:
        """The result of the node's first op, which the file never computes."""
        return call.op.compute_safely(self.mode.fake_quant.fake_quantize_inputs(node, call))

    def _from_integers(
        self, node: PlanNode, call: Call, integers: Tensor, device: torch.device
    ) -> Callable[[], Tensor]:
        """`_in_float` for later, when the model may have overwritten the operand."""
        row = self.mode.fake_quant.qparams_of(node.inputs[0])

        def compute() -> Tensor:
            x = QuantParams.from_row(row.tolist()).dequantize(integers).to(device)
            return self._in_float(node, call._replace(operands=(x,)))

        return compute

    def _laid_out(self, result: Tensor, operand: Tensor) -> Tensor:
        result = result.to(operand.device).detach()
        if result.is_contiguous() or result.stride() == operand.stride():
            return result
        self.layout.is_used |= self.layout.is_allowed
        return result if self.layout.is_allowed else result.contiguous()


def _only_reads(function: Any, args: tuple[Any, ...], kwargs: Any) -> bool:
    """A write through a view that it returns is another op."""
    try:
        return function in SPELLINGS and not parse(function, args, kwargs).inplace
    except (UnsupportedOp, TypeError):
        return False


def _on_result_of(before: Any, call: Call) -> Tensor:
    return call.op.compute_safely(call._replace(operands=(before(),)))
