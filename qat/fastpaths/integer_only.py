"""`eval()` with no gradients: the integer ops alone, with nothing in float beside them."""

import functools
import weakref
from collections.abc import Sequence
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
from qat.fastpaths.readback import Readback, memory_of
from qat.graph.plan import CallSite, PlanNode
from qat.intercept.pytrees import tensors_in
from qat.intercept.tags import READS_METADATA
from qat.kernels.memory import placeholder
from qat.numerics.scales import QuantParams
from qat.ops.weighted import Weighted

_READS_NO_MEMORY = {
    *READS_METADATA,
    *(Tensor.is_contiguous, Tensor.stride, Tensor.is_complex, Tensor.__len__),
    *(
        getattr(Tensor, name).__get__
        for name in ("is_nested", "is_cuda", "is_cpu", "requires_grad")
    ),
}


class IntegerOnly(FastPath):
    """A node that meets NaN, or anything else unusual, is left to the mode."""

    def __init__(self, mode: IntegerMode, layout: ChannelsLast, programs: ProgramCache) -> None:
        self.mode, self.layout, self.programs = mode, layout, programs
        self._results: dict[int, Tensor] = {}  # of the nodes whose last op is still to come
        self._known = Readback()
        self._operands: weakref.WeakSet[_Operand] = weakref.WeakSet()  # that placeholders may need
        self._has_lowered = False

    def run(self, site: CallSite, call: Call, lazy: LazyTensors) -> Any:
        node, x = site.node, call.operands[0]
        if call.inplace:
            self._keep_operands([x])
        if node.spec and node.spec.is_rescaled:
            return self._run_rescaled(site, call, lazy) if site.last else None
        if site.first:
            result = self._run_first(site, call, lazy)
            if call.inplace and node.inputs[0] is None:
                self._known.distrust([x])
            elif call.inplace and self._known.is_read:
                self._known.note_write(x)
            return result
        if node.index not in self._results:
            return None
        if site.last:
            result = self._results.pop(node.index)
            return self._laid_out(result if result.shape == x.shape else result.reshape(x.shape), x)
        if (before := lazy.get(x)) is None:
            return None
        compute = functools.partial(_on_result_of, before.compute, call._replace(operands=()))
        return lazy.watch(x.detach(), node.index, compute)  # another placeholder

    def _run_rescaled(self, site: CallSite, call: Call, lazy: LazyTensors) -> Tensor | None:
        layer = self.mode.rescalings.to_lower(site, call)
        if layer is None or (result := self._run_first(site, layer, lazy)) is None:
            return None
        self.mode.rescalings.release(site)
        return result.reshape(torch.broadcast_shapes(*(x.shape for x in call.operands)))

    def before_other(self, function: Any, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, ...]:
        if function in _READS_NO_MEMORY or not (self._known.is_read or self._operands):
            return args
        if not _only_reads(function, args, kwargs):
            tensors = tensors_in((args, kwargs))
            self._keep_operands(tensors)
            self._known.distrust(tensors)
        return args

    def finish(self, result: Any) -> Any:
        if self._has_lowered:
            self._known.prepare_next(self.programs.originals())
        return result

    def _keep_operands(self, written: Sequence[Tensor]) -> None:
        """Copy those that share memory with tensors which may be about to change."""
        if self._operands:
            memories = set(map(memory_of, written))
            for operand in list(self._operands):
                if None in memories or memory_of(operand.x) in memories:
                    operand.x = operand.x.clone()
                    self._operands.discard(operand)

    def _are_finite(self, node: PlanNode, call: Call) -> list[bool]:
        """For each operand, whether it is known to be. On the CPU it costs nothing to look."""
        known = self._known
        if not known.is_read and node.program_key and not call.operands[0].is_cpu:
            rows = (row for row in self.mode.qparams if row is not None)
            known.read(rows, self.programs.originals(), (*call.operands, *self.mode.inputs))
        return list(map(known.is_finite, node.inputs, call.operands)) if known.is_read else []

    def _run_first(self, site: CallSite, call: Call, lazy: LazyTensors) -> Any:
        node, x, known = site.node, call.operands[0], self._known
        self._results.pop(node.index, None)
        known.finite.discard(node.index)
        are_finite = self._are_finite(node, call)
        if isinstance(node.op, Movement) and any(are_finite[:1]):
            known.finite.add(node.index)
        program = self._program(node, call)
        if program is None or (inputs := program.integers(call.operands, are_finite)) is None:
            return None
        if known.is_read:
            known.finite.update(i for i in (*node.inputs, node.index) if i is not None)
        qparams = self.mode.fake_quant.qparams_of(node.index)
        if program.output.row != known.row(qparams):  # lowering has widened it
            self.mode.qparams[node.index] = known.new_row(program.output.row, qparams.device)
        result, *states = (each.to(x.device) for each in program(inputs))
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
        self._operands.add(operand := _Operand(x))
        compute = functools.partial(self._in_float_later, node, call._replace(operands=()), operand)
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
            self._has_lowered = True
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

    def _in_float_later(self, node: PlanNode, call: Call, operand: "_Operand") -> Tensor:
        return self._in_float(node, call._replace(operands=(operand.x,)))

    def _laid_out(self, result: Tensor, operand: Tensor) -> Tensor:
        result = result.to(operand.device).detach()
        if result.is_contiguous() or result.stride() == operand.stride():
            return result
        self.layout.is_used |= self.layout.is_allowed
        return result if self.layout.is_allowed else result.contiguous()


class _Operand:
    """A layer's input as it was, for as long as the layer's inner values may be asked for."""

    def __init__(self, x: Tensor) -> None:
        self.x = x


def _only_reads(function: Any, args: tuple[Any, ...], kwargs: Any) -> bool:
    """A write through a view that it returns is another op."""
    try:
        return function in SPELLINGS and not parse(function, args, kwargs).inplace
    except (UnsupportedOp, TypeError):
        return False


def _on_result_of(before: Any, call: Call) -> Tensor:
    return call.op.compute_safely(call._replace(operands=(before(),)))
