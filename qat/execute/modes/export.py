"""The mode behind `export()`: the nodes that `eval()` runs one by one, as one graph."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from qat.core.op import Call, Lowering, UnsupportedOp
from qat.core.program import lower_node, make_job
from qat.errors import QatError
from qat.execute.mask_chains import MaskChains
from qat.execute.mask_tracer import MaskTracer
from qat.execute.mode import Mode, Model
from qat.graph.passes.masks import mask_arguments
from qat.graph.plan import CallSite, Plan, PlanNode
from qat.intercept.tags import name_of
from qat.numerics.scales import QuantParams
from qat.tflite.builder import Builder
from qat.tflite.graph import Graph, Node
from qat.tflite.layout import Order, Shape, Value, channels_last_order, permuted, plain_order
from qat.tflite.simplify import simplify


@dataclass
class Lowered:
    graph: Graph
    plan: Plan
    moved_ranks: tuple[int, ...]  # inputs and outputs with this many axes have channels last
    values: dict[int, Value] = field(default_factory=dict)  # by plan node
    nodes: dict[int, list[Node]] = field(default_factory=dict)  # by plan node, before `simplify`
    results: dict[str, str] = field(
        default_factory=dict
    )  # each output's name in `forward`'s result
    # Of a streaming file: the names of each state's input and output, which come last.
    states: dict[str, str] = field(default_factory=dict)


def file_order(rank: int, moved_ranks: Sequence[int]) -> Order:
    """The order in which the file has the axes of an input or output."""
    return channels_last_order(rank) if rank in moved_ranks else plain_order(rank)


class ExportMode(Mode):
    """The float model runs alongside, to give shapes and constants. Call `finish` afterwards."""

    def __init__(
        self,
        model: Model,
        plan: Plan,
        input_shapes: Mapping[str, Shape],
        float_io: bool,
        channels_last: bool,
        streaming: bool,
    ) -> None:
        super().__init__(model, plan)
        self.input_shapes, self.float_io, self.streaming = input_shapes, float_io, streaming
        self.qparams = [
            None if row is None else QuantParams.from_row(row.tolist())
            for row in model.observer.calculate_qparams(plan.nodes)
        ]
        # Three axes may as well be batch, time and features, so they move only in a 1-D network.
        is_1d = any(node.op and node.op.spatial_rank == 1 for node in plan.nodes)
        moved_ranks = ((3, 4) if is_1d else (4,)) if channels_last else ()
        self.builder = Builder(model.target)
        self.masks = MaskTracer(
            self.builder, mask_arguments(plan), lambda rank: file_order(rank, moved_ranks)
        )
        self._mask_chains = MaskChains()
        self.lowered = Lowered(self.builder.graph, plan, moved_ranks)
        self._final_states: dict[int | None, list[Value]] = {}  # by node
        self._carried: dict[str, Value] = {}  # by the input that takes it at the next call

    def run_input(self, node: PlanNode, x: Tensor) -> Tensor:
        builder, qparams, shape = (
            self.builder,
            self.qparams[node.index],
            self.input_shapes[node.name],
        )
        builder.scope = node.name
        if self.float_io and qparams:
            self._require_portable_rounding(node, "Export with io='int'.")
        order = file_order(len(shape), self.lowered.moved_ranks)
        tensor = builder.input(
            node.name,
            permuted(shape, order),
            None if self.float_io else qparams,
            "int32" if node.is_integer else "float32",
        )
        self.lowered.values[node.index] = builder.convert(Value.stored(tensor, order), qparams)
        x = x.clone()
        self.masks.start(node.name, x)
        return x

    def _require_portable_rounding(self, node: PlanNode, remedy: str) -> None:
        target = self.builder.target
        if node.bits == 16 and not target.rounds_float_to_int16_portably:
            raise QatError(
                f"{node.name}: on target {target.name!r}, rounding float to int16 depends on the "
                f"processor. {remedy}"
            )

    def run_other(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.masks.run(name_of(function), function, args, kwargs)

    def run_site(self, site: CallSite, call: Call) -> Any:
        node, nodes = site.node, self.builder.graph.nodes
        if not (node.traced or node.program_key):  # an argument that is also a mask
            self._require_portable_rounding(node, "Pass the mask as an argument of its own.")
        if site.first:
            self.builder.scope, start = node.name, len(nodes)
            try:
                if call.op.is_mask:
                    self._lower_mask(node, call)
                else:
                    self._lower(node, call)
            except UnsupportedOp as reason:
                raise QatError(f"{node.name}: {reason} is not covered yet") from None
            self.lowered.nodes.setdefault(node.index, nodes[start:])
        if node.is_integer and node.moves_input:  # token numbers may become a mask
            return self.masks.run(
                "view", lambda x: call.op.compute(call._replace(operands=(x,))), call.operands, {}
            )
        return call.op.compute_safely(call)

    def _lower_mask(self, node: PlanNode, call: Call) -> None:
        """The op prepares its masks with PyTorch's functions, which the file then repeats."""
        with self.masks:
            call = self._mask_chains.continued(node, call)
            self._lower(node, call._replace(settings=call.settings._replace(inputs=self.masks)))

    def _lower(self, node: PlanNode, call: Call) -> None:
        assert node.spec is not None
        operands: list[Value | Tensor] = [
            x if source is None else self.lowered.values[source].reshaped(x.shape)
            for source, x in zip(node.inputs, call.operands, strict=True)
        ]
        if node.selected_state is not None:
            operands = [self._final_states[node.inputs[0]][node.selected_state]]
        own = [self.qparams[index] for index in (node.index, *(i for _, i in node.inner))]
        job = make_job(
            node.spec, call.settings, self.parameters(node, call), own, self.weight_state(node)
        )
        names: list[str] = []
        if self.streaming and node.is_stateful:
            names, operands[1:] = self._state_inputs(node, call, job)
        value, *final_states = lower_node(self.builder, job, operands)
        self.lowered.values[node.index], self._final_states[node.index] = value, final_states
        self._carried.update(zip(names, final_states, strict=False))

    def _state_inputs(
        self, node: PlanNode, call: Call, job: Lowering
    ) -> tuple[list[str], list[Value]]:
        """New inputs of the file, in place of the zeros or arguments that the states start from."""
        names, values = [], []
        states = call.op.inner_tensors(job.spec), node.inputs[1:], call.operands[1:]
        for name, source, state in zip(*states, strict=False):
            if state.any() if source is None else self.plan.nodes[source].state != "given":
                raise QatError(
                    f"{node.name} cannot stream from zero states, since the model sets its initial "
                    "state. Let forward take and return the states, and export without streaming."
                )
            identifier = re.sub(r"\W", "_", f"{node.name}_{name}")
            tensor = self.builder.tensor(identifier, tuple(state.shape), job.inner.get(name))
            self.builder.graph.inputs[tensor.name] = tensor
            names.append(tensor.name)
            values.append(Value.stored(tensor))
        return names, values

    def finish(self, argument_names: Sequence[str], results: Mapping[str, Tensor]) -> Lowered:
        graph, outputs = self.builder.graph, self.plan.outputs
        if self.streaming:  # the file's own states replace those that forward returns
            outputs = {n: i for n, i in outputs.items() if not self.plan.nodes[i].state} or outputs
        for position, (name, index) in enumerate(outputs.items()):
            public = name if name and not name[0].isdigit() else f"output_{position}"
            self._add_output(public, self.lowered.values[index].reshaped(results[name].shape))
            self.lowered.results[public] = name
        for name, value in self._carried.items():
            self.lowered.states[name] = f"next_{name}"
            self._add_output(f"next_{name}", value, is_state=True)
        simplify(graph)
        readers = graph.readers()
        graph.inputs = {
            name: graph.inputs[name]
            for name in (*argument_names, *self._carried)
            if name in graph.inputs and readers[graph.inputs[name]]
        }
        return self.lowered

    def _add_output(self, name: str, value: Value, is_state: bool = False) -> None:
        builder, graph = self.builder, self.builder.graph
        builder.scope = name
        tensor = builder.arrange(value, file_order(len(value.shape), self.lowered.moved_ranks))
        if self.float_io and not is_state:
            tensor = builder.requantize(tensor, None)
        if tensor in (*graph.inputs.values(), *graph.outputs.values()):
            tensor = builder.copy(tensor, tensor.shape)  # each end needs memory of its own
        graph.outputs[name] = tensor
