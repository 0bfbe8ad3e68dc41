"""Runs the float model and `eval()` on the same batch, and compares them layer by layer."""

import torch
from torch import Tensor

from qat.batches import float_type
from qat.diagnosis.isolation import isolated
from qat.diagnosis.layers import LayerNames
from qat.diagnosis.statistics import Statistics
from qat.errors import QatError
from qat.numerics.scales import Quantization
from qat.ops.masking import BLOCKING, MASK
from qat.plan.evaluation import ExactPass
from qat.plan.float_pass import FloatPass
from qat.plan.prepared import Prepared
from qat.plan.scope import Arguments
from qat.plan.sites import Step


class _Reference(FloatPass):
    """Also shows the tensors inside recurrent layers, where a cell may saturate unseen."""

    def note_parts(self, step: Step, values: dict[str, list[Tensor]]) -> None:
        assert self.watch is not None
        for name, part in self.parts_of(step).items():
            if part is not step:
                self.watch(part, torch.cat([x.flatten() for x in values[name]]))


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
            plan = prepared.record(copied())
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            raise QatError(f"forward fails on the batch: {error}") from error
        prepared.ranges.require_known(plan)
        prepared.ranges.move_to(prepared.device())
        names, reference = self.names.of(plan), dict[int, Tensor]()

        def keep(step: Step, value: Tensor) -> None:
            reference[step.index] = value.to(torch.float32, copy=True)

        def compare(step: Step, value: Tensor | None) -> None:
            real, name = reference.pop(step.index), names[step.index]
            usable = real.isfinite() if value is None else real.isfinite() & value.isfinite()
            if step.layer and step.layer.op == MASK.name:  # a blocked entry is no signal
                usable &= real > BLOCKING
            if not usable.any():
                return
            if name not in self.layers:
                grid = exact.grids[step.index]  # as lowering has widened it
                q = None if grid is None else Quantization.from_grid(grid.tolist())
                self.layers[name] = Statistics(q, step.fixed is not None)
            self.layers[name].sources.update(names[i] for i in step.inputs if i is not None)
            self.layers[name].add(real[usable], None if value is None else value[usable].float())
            for index in reference.keys() & step.inner:
                compare(plan.steps[index], None)

        exact = ExactPass(prepared, plan, root)
        for run, watch in (_Reference(prepared, plan, root), keep), (exact, compare):
            run.watch = watch
            with isolated(prepared):  # so that both start from the same state
                run.run(copied())
