"""The pass behind `export()`: the layers that `eval()` runs one by one, as one graph."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from qat.errors import QatError
from qat.numerics.scales import Quantization
from qat.ops.base import OPS, Call
from qat.ops.exact import lower_layer
from qat.ops.pooling import Pool
from qat.ops.weighted import Convolution
from qat.plan.passes import ModelState, Pass, compute
from qat.plan.scope import Arguments, Scope
from qat.plan.sites import Plan, Site, Step
from qat.plan.structure import leaves
from qat.tflite.builder import Builder
from qat.tflite.graph import Graph, Node
from qat.tflite.layout import Order, Value, channels_last_order, plain_order
from qat.tflite.simplify import simplify


@dataclass
class Lowered:
    graph: Graph
    plan: Plan
    values: dict[int, Value]  # by step
    nodes: dict[int, list[Node]]  # by step, as they were before the layout pass
    results: dict[str, str]  # each output's name among the results of `forward`
    moved_ranks: tuple[int, ...]  # inputs and outputs with this many axes have channels last


def file_order(rank: int, moved_ranks: Sequence[int]) -> Order:
    """The order in which the file has the axes of an input or output."""
    return channels_last_order(rank) if rank in moved_ranks else plain_order(rank)


class LoweringPass(Pass):
    def __init__(
        self, state: ModelState, plan: Plan, scope: Scope, float_io: bool, channels_last: bool
    ) -> None:
        super().__init__(state, plan, scope, strict=True)
        self.float_io = float_io
        self.quantizations = [
            None if grid is None else Quantization.from_grid(grid.tolist())
            for grid in state.ranges.grids(plan)
        ]
        # Three axes may as well be batch, time and features, so they move only in a 1-D network.
        ops = [OPS[step.layer.op] for step in plan.steps if step.layer]
        is_1d = any(isinstance(op, (Convolution, Pool)) and op.rank == 1 for op in ops)
        moved_ranks = ((3, 4) if is_1d else (4,)) if channels_last else ()
        self.builder = Builder()
        self.lowered = Lowered(self.builder.graph, plan, {}, {}, {}, moved_ranks)

    def lower(self, arguments: Arguments) -> Lowered:
        result = self.run(arguments)
        if not self.matcher.kept_to(self.plan.entries[""].sites, result):
            raise QatError("forward took two different paths on the same input, in eval mode")
        graph = self.builder.graph
        names = [name for name, _ in self.scope.leaves(arguments)]
        graph.inputs = {name: graph.inputs[name] for name in names if name in graph.inputs}
        results = dict(leaves(result))
        for position, (name, index) in enumerate(self.plan.outputs.items()):
            public = name if name and not name[0].isdigit() else f"output_{position}"
            self._add_output(public, self.lowered.values[index].reshaped(results[name].shape))
            self.lowered.results[public] = name
        simplify(graph)
        return self.lowered

    def run_input(self, step: Step, x: Tensor) -> Tensor:
        self.builder.scope = step.name
        quantization = self.quantizations[step.index]
        order = file_order(x.dim(), self.lowered.moved_ranks)
        shape = tuple(x.shape[axis] for axis in order)
        tensor = self.builder.input(step.name, shape, None if self.float_io else quantization)
        self.lowered.values[step.index] = self.builder.convert(
            Value.stored(tensor, order), quantization
        )
        return x.clone()

    def run_site(self, site: Site, call: Call) -> Tensor:
        step, nodes = site.step, self.builder.graph.nodes
        if site.first and step.layer:
            operands = [
                x if source is None else self.lowered.values[source].reshaped(x.shape)
                for source, x in zip(step.inputs, call.operands, strict=True)
            ]
            self.builder.scope, start = step.name, len(nodes)
            parameters, output = self.parameters_of(step, call), self.quantizations[step.index]
            value = lower_layer(self.builder, step.layer, operands, parameters, output)
            self.lowered.values[step.index], self.lowered.nodes[step.index] = value, nodes[start:]
        return compute(call)

    def _add_output(self, name: str, value: Value) -> None:
        builder, graph = self.builder, self.builder.graph
        builder.scope = name
        order = file_order(len(value.shape), self.lowered.moved_ranks)
        value = Value.stored(builder.arrange(value, order))
        tensor = builder.convert(value, None).tensor if self.float_io else value.tensor
        if tensor in (*graph.inputs.values(), *graph.outputs.values()):
            tensor = builder.copy(tensor, tensor.shape)  # each end needs memory of its own
        graph.outputs[name] = tensor
