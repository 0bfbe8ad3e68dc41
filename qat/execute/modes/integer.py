"""The mode behind `eval()`: every node's output is what the runtime's integer ops give."""

from typing import Any

import torch
from torch import Tensor

from qat.core.op import Call
from qat.execute.mask_chains import MaskChains
from qat.execute.mode import Mode, Model
from qat.execute.modes.fake_quant import FakeQuantMode
from qat.execute.opaque import dynamic_tensors, run_program
from qat.execute.rescaling import Rescalings
from qat.graph.plan import CallSite, Plan, PlanNode
from qat.kernels.fake_quant import straight_through
from qat.numerics import xnnpack


class IntegerMode(Mode):
    """Fake quantization runs alongside the integers.

    It supplies the gradient, carries NaN, and gives hooks the values between a convolution, its
    batch norm and its activation, which the file never computes.
    """

    def __init__(self, model: Model, plan: Plan) -> None:
        super().__init__(model, plan)
        self.fake_quant = FakeQuantMode(model, plan)
        self.observations = self.fake_quant.observations  # in case the call is a training step
        # Lowering may widen an output's scale, and later nodes must read it at that scale.
        self.qparams = self.fake_quant.qparams
        self._rounds_to_even = model.target.rounds_int8_input_to_even
        self._exact: dict[int, list[Tensor]] = {}
        self.inputs: list[Tensor] = []  # as `forward` has got them, for a fast path to look through
        self._masks = MaskChains()
        self.rescalings = Rescalings()

    def run_input(self, node: PlanNode, x: Tensor) -> Tensor:
        result = self._rounded_input(node, x)
        if node.rounds and not torch.compiler.is_compiling():
            self.inputs.append(result)
        return result

    def _rounded_input(self, node: PlanNode, x: Tensor) -> Tensor:
        approximate = self.fake_quant.run_input(node, x)
        if not (self._rounds_to_even and node.rounds and node.bits == 8):
            return approximate
        qparams = self.fake_quant.qparams_of(node.index).to(x.device)
        return _in_place_of(approximate, xnnpack.levels(x.detach(), qparams) * qparams[0])

    def run_site(self, site: CallSite, call: Call) -> Any:
        node = site.node
        if node.is_quantized and node.moves_input and node.inputs[0] is not None:
            self.qparams[node.index] = self.qparams[node.inputs[0]]
        if node.is_quantized and not (node.traced or node.program_key):
            return self.run_input(node, call.operands[0])  # an argument that is also a mask
        result = self.fake_quant.run_site(site, call)
        if not node.program_key:
            return result
        approximate = list(result) if isinstance(result, tuple) else [result]
        if call.op.is_mask:
            call = self._masks.continued(node, call)
        if layer := self.rescalings.to_lower(site, call):
            self._exact[node.index] = self._run_integers(node, layer, approximate)
        if not self.is_checkpointed:
            self.rescalings.release(site)
        if not site.last or node.index not in self._exact:
            return result
        exact = self._exact[node.index] if self.is_checkpointed else self._exact.pop(node.index)
        results = [_in_place_of(*pair) for pair in zip(approximate, exact, strict=True)]
        return tuple(results) if isinstance(result, tuple) else results[0]

    def _run_integers(self, node: PlanNode, call: Call, likes: list[Tensor]) -> list[Tensor]:
        *exact, self.qparams[node.index] = run_program(
            node.program_key,
            [like.detach() for like in likes],
            [operand.detach() for operand in call.operands],
            [None if source is None else self.qparams[source] for source in node.inputs],
            [None if p is None else p.detach() for p in self.parameters(node, call)],
            [self.qparams[index] for index in (node.index, *[i for _, i in node.inner])],
            [None if x is None else x.detach() for x in dynamic_tensors(call)],
            self.weight_state(node),
        )
        return exact


def _in_place_of(approximate: Tensor, exact: Tensor) -> Tensor:
    exact = exact.view(approximate.shape).masked_fill(approximate.isnan(), torch.nan)
    return straight_through(exact.to(approximate.dtype), approximate)
