"""The mode behind calibration, a delayed start, and comparisons with float."""

from typing import Any

from torch import Tensor

from qat.core.op import Call, InnerValues
from qat.execute.mode import Mode, Model
from qat.execute.observations import min_max_of
from qat.graph.plan import CallSite, Plan, PlanNode
from qat.kernels.fake_quant import UNBOUNDED
from qat.quantizers.weights import MOST_ROUNDING_NOISE


class ObserveMode(Mode):
    """Computes what the float model does, and observes each range."""

    def __init__(self, model: Model, plan: Plan, is_training: bool = False) -> None:
        super().__init__(model, plan)
        self.is_strict = not is_training
        self.observations.reads_values = model.observer.reads_values
        self.observations.summaries = None if is_training else []

    def run_input(self, node: PlanNode, x: Tensor) -> Tensor:
        if node.spec is None:  # a submodule's argument is another node's output
            self._observe(node, x)
        return x.clone() if node.rounds else x  # one tensor may be passed as two arguments

    def run_site(self, site: CallSite, call: Call) -> Any:
        node = site.node
        if site.first and node.inner:
            result, values = call.op.compute_with_inner(call)
            self.observe_inner(node, values)
        else:
            result = call.op.compute_safely(call)
        if site.first:
            self._observe_noise(node, call, result)
        if not site.last or (node.is_stateful and node.inner):  # whose output is an inner tensor
            return result
        if (covered := call.op.covered_values(call)) is not None:
            self.observations.add(node, min_max_of([covered]))
        else:
            self._observe(node, result[0] if isinstance(result, tuple) else result)
        return result

    def observe_inner(self, node: PlanNode, values: InnerValues) -> None:
        self.observations.add_inner(self.plan, node, values)

    def _observe_noise(self, node: PlanNode, call: Call, result: Tensor) -> None:
        calibration, name = self.model.calibration, node.noise_name
        if calibration is None or name is None:
            return
        noise = call.op.rounding_noise(call, result)
        if noise is not None and (name in self.model.observer.rows or noise > MOST_ROUNDING_NOISE):
            calibration.add([name], {name: min_max_of([noise])}, ())

    def _observe(self, node: PlanNode, x: Tensor) -> None:
        if node.observes is not None:
            self.observations.add_values(node, min_max_of([x]), x, UNBOUNDED)
