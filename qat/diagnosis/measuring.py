"""Runs the float model and `eval()` on the same batch, and compares them layer by layer."""

from collections.abc import Callable

import torch
from torch import Tensor

from qat.batches import float_type
from qat.checks.isolation import isolated
from qat.checks.layers import LayerNames
from qat.core.op import InnerValues
from qat.diagnosis.statistics import Statistics
from qat.errors import ForwardError, QatError
from qat.execute.interpreter import Interpreter
from qat.execute.modes.integer import IntegerMode
from qat.execute.modes.observe import ObserveMode
from qat.graph.plan import Plan, PlanNode
from qat.intercept.forward import Arguments
from qat.model.prepared import Prepared
from qat.numerics.scales import QuantParams


class _Reference(ObserveMode):
    """Also shows the tensors inside stateful ops, where a cell may saturate unseen."""

    def __init__(
        self, prepared: Prepared, plan: Plan, watch: Callable[[PlanNode, Tensor], None]
    ) -> None:
        super().__init__(prepared, plan)
        self.watch = watch

    def observe_inner(self, node: PlanNode, values: InnerValues) -> None:
        for name, index in node.inner[1:] if node.is_stateful else ():
            self.watch(self.plan.nodes[index], torch.cat([x.flatten() for x in values[name]]))


class Measurement:
    """The statistics of each layer, by name. Use it inside `isolated`."""

    def __init__(self, prepared: Prepared) -> None:
        self.prepared = prepared
        self.names = LayerNames()
        self.layers: dict[str, Statistics] = {}

    def add(self, arguments: Arguments) -> None:
        prepared, root = self.prepared, self.prepared.root

        def copied() -> Arguments:  # `forward` may write to its input
            return root.map(lambda _, x: x.to(float_type(prepared, x), copy=True), arguments)

        try:
            with prepared.attributing_errors(copied()):
                plan = prepared.make_plan(copied())
        except ForwardError as error:
            raise QatError(f"forward fails on the batch: {error}") from error
        prepared.observer.require_known(plan.required_ranges)
        prepared.observer.move_to(prepared.device())
        names, reference = self.names.of(plan), dict[int, Tensor]()

        def keep(node: PlanNode, value: Tensor) -> None:
            reference[node.index] = value.to(torch.float32, copy=True)

        def compare(node: PlanNode, value: Tensor | None) -> None:
            real, name = reference.pop(node.index), names[node.index]
            usable = real.isfinite() if value is None else real.isfinite() & value.isfinite()
            # A mask's rows are shifted, which only the softmax undoes.
            if node.is_deferred or (node.op and node.op.is_mask):
                if scores := self.layers.get(names[node.inputs[0] or 0]):
                    self.layers[name] = scores
                return
            if not usable.any():
                return
            if name not in self.layers:
                row = exact.qparams[node.index]  # as lowering has widened it
                q = None if row is None else QuantParams.from_row(row.tolist())
                self.layers[name] = Statistics(q, node.fixed is not None)
            self.layers[name].sources.update(names[i] for i in node.inputs if i is not None)
            self.layers[name].add(real[usable], None if value is None else value[usable].float())
            for index in reference.keys() & [index for _, index in node.inner]:
                compare(plan.nodes[index], None)

        exact = IntegerMode(prepared, plan)
        for mode, watch in (_Reference(prepared, plan, keep), keep), (exact, compare):
            interpreter = Interpreter(mode, root)
            interpreter.watch = watch
            with isolated(prepared):  # so that both start from the same state
                interpreter.run(copied())
