"""The pass behind `export()`: the layers that `eval()` runs one by one, as one graph."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from qat.errors import QatError
from qat.numerics.scales import Quantization
from qat.ops.base import OPS, Call, Movement, Uncovered
from qat.ops.exact import lower_layer
from qat.ops.masking import MASK
from qat.ops.pooling import Pool
from qat.ops.recurrent.cell import scale_kinds
from qat.ops.recurrent.layer import FINAL_STATE, Recurrent, lower_recurrent
from qat.ops.weighted import Convolution
from qat.plan.masks import MaskTracer
from qat.plan.passes import ModelState, Pass, compute
from qat.plan.recording import name_of
from qat.plan.scope import Arguments, Scope
from qat.plan.sites import Plan, Site, Step
from qat.plan.structure import plain_tensors
from qat.tflite.builder import Builder
from qat.tflite.graph import Graph, Node
from qat.tflite.layout import Order, Value, channels_last_order, permuted, plain_order
from qat.tflite.simplify import simplify


@dataclass
class Lowered:
    graph: Graph
    plan: Plan
    values: dict[int, Value]  # by step
    nodes: dict[int, list[Node]]  # by step, as they were before the layout pass
    results: dict[str, str]  # each output's name among the results of `forward`
    moved_ranks: tuple[int, ...]  # inputs and outputs with this many axes have channels last
    # Of a streaming file: the names of each state's input and output, which come last.
    states: dict[str, str] = field(default_factory=dict)


def file_order(rank: int, moved_ranks: Sequence[int]) -> Order:
    """The order in which the file has the axes of an input or output."""
    return channels_last_order(rank) if rank in moved_ranks else plain_order(rank)


class LoweringPass(Pass):
    def __init__(
        self,
        state: ModelState,
        plan: Plan,
        scope: Scope,
        float_io: bool,
        channels_last: bool,
        streaming: bool,
    ) -> None:
        super().__init__(state, plan, scope, strict=True)
        self.float_io, self.streaming = float_io, streaming
        self._finals: dict[int | None, list[Value]] = {}  # each recurrent step's final states
        self._carried: dict[str, Value] = {}  # by the input that takes it at the next call
        self._masks = MaskTracer()
        self._shapes: dict[str, tuple[int, ...]] = {}
        self.quantizations = [
            None if grid is None else Quantization.from_grid(grid.tolist())
            for grid in state.ranges.grids(plan)
        ]
        # Three axes may as well be batch, time and features, so they move only in a 1-D network.
        ops = [OPS[step.layer.op] for step in plan.steps if step.layer]
        is_1d = any(isinstance(op, (Convolution, Pool)) and op.rank == 1 for op in ops)
        moved_ranks = ((3, 4) if is_1d else (4,)) if channels_last else ()
        self.builder = Builder(state.config.target)
        self.lowered = Lowered(self.builder.graph, plan, {}, {}, {}, moved_ranks)

    def lower(self, arguments: Arguments) -> Lowered:
        self._shapes = {n: tuple(x.shape) for n, x in self.scope.plain_tensors(arguments).items()}
        for name, x in self.scope.leaves(arguments):
            if isinstance(x, Tensor) and name not in self.plan.entries[""].arguments:
                self._masks.start(name, x)
        result = self.run(arguments)
        if not self.matcher.kept_to(self.plan.entries[""].sites, result):
            raise QatError("forward took two different paths on the same input, in eval mode")
        graph, results, outputs = self.builder.graph, plain_tensors(result), self.plan.outputs
        if self.streaming:  # the file's own states replace those that forward returns
            outputs = {n: i for n, i in outputs.items() if not self.plan.steps[i].state} or outputs
        for position, (name, index) in enumerate(outputs.items()):
            public = name if name and not name[0].isdigit() else f"output_{position}"
            self._add_output(public, self.lowered.values[index].reshaped(results[name].shape))
            self.lowered.results[public] = name
        for name, value in self._carried.items():
            self.lowered.states[name] = f"next_{name}"
            self._add_output(f"next_{name}", value, is_state=True)
        simplify(graph)
        names, readers = [name for name, _ in self.scope.leaves(arguments)], graph.readers()
        used = [name for name in (*names, *self._carried) if readers.get(graph.inputs.get(name))]  # type: ignore[arg-type]
        graph.inputs = {name: graph.inputs[name] for name in used}
        return self.lowered

    def run_input(self, step: Step, x: Tensor) -> Tensor:
        self.builder.scope = step.name
        quantization, shape = self.quantizations[step.index], self._shapes[step.name]
        if self.float_io and quantization and (step.bits, self.builder.target) == (16, "xnnpack"):
            raise QatError(
                f"{step.name}: on target 'xnnpack', rounding float to int16 depends on the "
                "processor. Export with io='int'."
            )
        order = file_order(len(shape), self.lowered.moved_ranks)
        tensor = self.builder.input(
            step.name,
            permuted(shape, order),
            None if self.float_io else quantization,
            "int32" if step.is_integer else "float32",
        )
        self.lowered.values[step.index] = self.builder.convert(
            Value.stored(tensor, order), quantization
        )
        x = x.clone()
        if step.is_integer:
            self._masks.start(step.name, x)
        return x

    def run_other(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._masks.run(name_of(function), function, args, kwargs)

    def run_site(self, site: Site, call: Call) -> Any:
        step, nodes = site.step, self.builder.graph.nodes
        if site.first and step.layer:
            operands = [
                x if source is None else self.lowered.values[source].reshaped(x.shape)
                for source, x in zip(step.inputs, call.operands, strict=True)
            ]
            self.builder.scope, start = step.name, len(nodes)
            parameters, output = self.parameters_of(step, call), self.quantizations[step.index]
            if isinstance(call.op, Recurrent):
                value = self.builder.convert(
                    self._lower_recurrent(step, operands, parameters), output
                )
            elif call.op is FINAL_STATE:
                value = self.builder.convert(self._finals[step.inputs[0]][call.settings[0]], output)
            else:
                value = self._lower_layer(step, call, operands, parameters)
            self.lowered.values[step.index] = value
            self.lowered.nodes.setdefault(step.index, nodes[start:])
        if step.is_integer and isinstance(call.op, Movement):  # token numbers may become a mask
            return self._masks.run(
                "view", lambda x: compute(call._replace(operands=(x,))), call.operands, {}
            )
        return compute(call)

    def _lower_layer(
        self, step: Step, call: Call, operands: list[Any], parameters: list[Tensor | None]
    ) -> Value:
        assert step.layer is not None
        extra = self._masks.lower(self.builder, call.extra) if call.op is MASK else call.extra
        inner = [q for index in step.inner if (q := self.quantizations[index])]
        output = self.quantizations[step.index]
        try:
            return lower_layer(self.builder, step.layer, operands, parameters, output, extra, inner)
        except Uncovered as reason:
            raise QatError(f"{step.name}: {reason} is not covered yet") from None

    def _lower_recurrent(
        self, step: Step, operands: list[Any], parameters: list[Tensor | None]
    ) -> Value:
        layer, (x, *states) = step.layer, operands
        assert layer is not None
        parts = zip(scale_kinds(layer), (step.index, *step.inner), strict=False)
        scales = {
            n: q for n, index in parts if layer.quantized and (q := self.quantizations[index])
        }
        names = []
        for number, kind in enumerate(("hidden", "cell")[: len(states) * self.streaming]):
            source, state = step.inputs[1 + number], states[number]
            if state.any() if source is None else self.plan.steps[source].state != "given":
                raise QatError(
                    f"{step.name} cannot stream from zero states, since the model sets its initial "
                    "state. Let forward take and return the states, and export without streaming."
                )
            tensor = self.builder.tensor(
                re.sub(r"\W", "_", f"{step.name}_{kind}"), tuple(state.shape), scales.get(kind)
            )
            self.builder.graph.inputs[tensor.name], states[number] = tensor, Value.stored(tensor)
            names.append(tensor.name)
        y, *self._finals[step.index] = lower_recurrent(
            self.builder, layer, x, states, parameters, scales
        )
        self._carried.update(zip(names, self._finals[step.index], strict=False))
        return y

    def _add_output(self, name: str, value: Value, is_state: bool = False) -> None:
        builder, graph = self.builder, self.builder.graph
        builder.scope = name
        order = file_order(len(value.shape), self.lowered.moved_ranks)
        value = Value.stored(builder.arrange(value, order))
        tensor = (
            builder.convert(value, None).tensor if self.float_io and not is_state else value.tensor
        )
        if tensor in (*graph.inputs.values(), *graph.outputs.values()):
            tensor = builder.copy(tensor, tensor.shape)  # each end needs memory of its own
        graph.outputs[name] = tensor
