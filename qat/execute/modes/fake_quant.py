"""The mode behind `train()`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from qat.core.op import Call, FakeQuantizer, InnerValues
from qat.core.powers import ROOTS
from qat.execute.mode import Mode, Model
from qat.execute.observations import min_max_of
from qat.execute.widening import widen
from qat.graph.plan import CallSite, Plan, PlanNode
from qat.kernels.fake_quant import UNBOUNDED, fake_quantize
from qat.quantizers.opening import open_call
from qat.quantizers.weights import WeightQuantizer
from qat.tflite.builder import Bounds


class FakeQuantMode(Mode):
    """Fake-quantizes with the scales as they stood when the call began.

    So one kernel can both observe and quantize a tensor. Only the first training call to reach a
    node reads its tensor twice, to initialize the range if there is none. Those nodes are `new`.
    """

    def __init__(
        self, model: Model, plan: Plan, is_training: bool = False, new: Iterable[int] = ()
    ) -> None:
        super().__init__(model, plan)
        observer = model.observer
        self.is_strict = not is_training
        self.opening = open_call(observer, plan.nodes)
        self.qparams, self.observations.blanks = self.opening.qparams.copy(), self.opening.blanks
        self.new = {*new}  # the compiler of PyTorch 2.11 fails on `set` of a set
        self.rounds_probabilities = self.is_strict or model.rounds_every_output
        self.learned = observer.learned
        self.observations.reads_values = (
            observer.reads_values and is_training and not observer.is_frozen
        )
        self._weight_quantizers: dict[int, WeightQuantizer] = {}

    def run_input(self, node: PlanNode, x: Tensor) -> Tensor:
        # A submodule's argument is another node's output, and that node has already observed it.
        return self.fake_quantize(node, x, observe=node.spec is None) if node.rounds else x

    def run_site(self, site: CallSite, call: Call) -> Any:
        node = site.node
        if site.first and node.spec and node.spec.quantized:
            if node.spec.may_widen and node.observes and node.index in self.new and site.last:
                self.init_range(node, min_max_of([call.op.compute_safely(call)]))
            widen(self.qparams, node, call)
            call = self.fake_quantize_inputs(node, call)
        return self.compute_output(site, call)

    def fake_quantize_inputs(self, node: PlanNode, call: Call) -> Call:
        return call.op.fake_quantize_inputs(call, self.quantizer_of(node))

    def compute_output(self, site: CallSite, call: Call) -> Any:
        if site.last and site.node.rounds:
            return call.op.fake_quantize_output(call, self.quantizer_of(site.node))
        return call.op.compute_safely(call)

    def quantizer_of(self, node: PlanNode) -> FakeQuantizer:
        return _NodeQuantizer(self, node)

    def qparams_of(self, index: int | None) -> Tensor:
        qparams = None if index is None else self.qparams[index]
        assert qparams is not None
        return qparams

    def weight_quantizer(self, node: PlanNode) -> WeightQuantizer:
        """The same object throughout the call."""
        if node.index not in self._weight_quantizers:
            assert node.spec is not None
            kind, bits = node.spec.weight_quantizer, node.spec.weight_bits
            self._weight_quantizers[node.index] = kind(bits, self.weight_state(node))
        quantizer = self._weight_quantizers[node.index]
        quantizer.log_scale = self._log_scale(node.weights_name)  # a repeat has a graph of its own
        return quantizer

    def fake_quantize(
        self,
        node: PlanNode,
        x: Tensor,
        bounds: Bounds = UNBOUNDED,
        observe: bool = True,
        may_overwrite: bool = False,
    ) -> Tensor:
        if node.index in self.new:
            self.init_range(node, min_max_of([x.detach().clamp(*bounds)]))
        log_scale = self._log_scale(node.ranges[0]) if node.may_clip else None
        qparams = self.qparams_of(node.index).to(x.device)
        if node.spec is not None and node.spec.form == ROOTS:  # its roots lose too little to learn
            qparams = torch.zeros_like(qparams)
        # A selective checkpoint may hold `x` for its second run.
        in_place = may_overwrite and not (self.is_checkpointed or self.observations.reads_values)
        seen = self.observations.row_for(node if observe else None, x)
        result, min_max = fake_quantize(x, qparams, None, bounds, log_scale, seen, in_place)
        if observe:
            self.observations.add_values(node, min_max, x, bounds)
        return result

    def init_range(self, node: PlanNode, min_max: Tensor) -> None:
        """Give a node that has no qparams yet those of this batch."""
        self.new.discard(node.index)
        known = self.qparams_of(node.index).to(min_max.device)
        own = node.qscheme.qparams(min_max[0, 0], min_max[0, 1]).where(min_max.isfinite().all(), 0)
        self.qparams[node.index] = known.where(known[0] > 0, own)

    def _log_scale(self, name: str | None) -> Tensor | None:
        return None if self.learned is None else self.learned.log_scale(name)


class _NodeQuantizer:
    """The `FakeQuantizer` of one node."""

    def __init__(self, mode: FakeQuantMode, node: PlanNode) -> None:
        assert node.spec is not None
        self.mode, self.node, self.spec = mode, node, node.spec

    @property
    def is_fixed(self) -> bool:
        return self.node.fixed is not None

    @property
    def feeds_only_loss(self) -> bool:
        return self.node.feeds_only_loss and not self.mode.rounds_probabilities

    def input_qparams(self, position: int) -> Tensor | None:
        index = self.node.inputs[position]
        return None if index is None else self.mode.qparams[index]

    def output_qparams(self) -> Tensor:
        return self.mode.qparams_of(self.node.index)

    def parameters(self, call: Call) -> list[Tensor | None]:
        return self.mode.parameters(self.node, call)

    def weight_quantizer(self) -> WeightQuantizer:
        return self.mode.weight_quantizer(self.node)

    def fake_quantize(self, x: Tensor, bounds: Bounds = UNBOUNDED, observe: bool = True) -> Tensor:
        return self.mode.fake_quantize(self.node, x, bounds, observe)

    def fake_quantize_operand(self, x: Tensor, bounds: Bounds = UNBOUNDED) -> Tensor:
        is_saved = self.mode.learned is not None and torch.is_grad_enabled()  # for its gradient
        return self.mode.fake_quantize(self.node, x.clone() if is_saved else x, bounds)

    def fake_quantize_result(self, x: Tensor) -> Tensor:
        return self.mode.fake_quantize(self.node, x, may_overwrite=True)

    def cover(self, x: Tensor) -> None:
        min_max = min_max_of([x])
        if self.node.index in self.mode.new:
            self.mode.init_range(self.node, min_max)
        self.mode.observations.add(self.node, min_max)

    def inner_qparams(self, call: Call) -> dict[str, Tensor]:
        mode = self.mode
        if self.node.index in mode.new:
            with torch.no_grad():
                _, values = call.op.compute_with_inner(call)
            for name, index in self.node.inner:
                mode.init_range(mode.plan.nodes[index], min_max_of(values[name]))
        return {name: mode.qparams_of(index) for name, index in self.node.inner}

    def inner_row(self, name: str, like: Tensor) -> Tensor | None:
        node, observations = (
            self.mode.plan.nodes[dict(self.node.inner)[name]],
            self.mode.observations,
        )
        if (row := observations.row_for(node, like)) is not None:
            observations.add(node, row)
        return row

    def observe_inner(self, values: InnerValues) -> None:
        self.mode.observations.add_inner(self.mode.plan, self.node, values)
