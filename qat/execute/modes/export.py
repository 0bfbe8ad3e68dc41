"""The mode behind `export()`: the nodes that `eval()` runs one by one, as one graph."""

import functools
import re
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.core.mask_terms import file_type
from qat.core.op import Call, Lowering, UnsupportedOp
from qat.core.program import lower_node, make_job
from qat.errors import QatError, unknown_name
from qat.execute.loops import least_turns
from qat.execute.lowered import Ends, Lowered, file_order
from qat.execute.mask_chains import MaskChains
from qat.execute.mask_tracer import MaskTracer
from qat.execute.mode import Mode, Model
from qat.execute.rescaling import Rescalings
from qat.execute.scans import lower_as_scan
from qat.graph.passes.masks import plain_arguments
from qat.graph.plan import CallSite, Plan, PlanNode
from qat.intercept.tags import name_of
from qat.numerics.scales import QuantParams
from qat.targets import RUNTIMES, faults_to_avoid, require_version
from qat.tflite import graph as tflite
from qat.tflite.builder import Builder
from qat.tflite.faults import avoid_faults
from qat.tflite.graph import Graph
from qat.tflite.layout import Shape, Value, permuted
from qat.tflite.loops.rolling import roll_loops
from qat.tflite.one_hot import multiply_one_hot_rows
from qat.tflite.overwrites import avoid_overwrites
from qat.tflite.simplify import Constraints, optimize, simplify
from qat.tflite.size_guards import fixed_inputs
from qat.tflite.streaming.rewrite import stream_graph


class Recurrence(Enum):
    """How stateful ops are lowered."""

    WHOLE = "over the sequence, from the states that `forward` gives"
    CARRIED = "from states that the file takes, and returns"
    DEFERRED = "once `ExportMode.stream` has found which of them run along time"


class Passed(NamedTuple):
    """A tensor that a part of the model takes or returns."""

    node: PlanNode
    shape: Shape


class ExportMode(Mode):
    """The float model runs alongside, for shapes and constants. Then `add_ends`, and `finish`."""

    def __init__(
        self,
        model: Model,
        plan: Plan,
        input_shapes: Mapping[str, Shape],
        ends: Ends,
        recurrence: Recurrence,
    ) -> None:
        super().__init__(model, plan)
        self.input_shapes, self.ends, self.recurrence = input_shapes, ends, recurrence
        self._argument_names: Sequence[str] = ()
        self.qparams = [
            None if row is None else QuantParams.from_row(row.tolist())
            for row in model.observer.calculate_qparams(plan.nodes)
        ]
        # Three axes may as well be batch, time and features, so they move only in a 1-D network.
        ranks = {4, *(2 + n.op.spatial_rank for n in plan.nodes if n.op and n.op.spatial_rank)}
        moved_ranks = tuple(sorted(ranks)) if ends.channels_last else ()
        self.builder = Builder(model.target)
        self.builder.will_stream = recurrence is Recurrence.DEFERRED
        self.masks = MaskTracer(
            self.builder, plain_arguments(plan), lambda rank: file_order(rank, moved_ranks)
        )
        self._mask_chains, self._rescalings = MaskChains(), Rescalings()
        self.lowered = Lowered(self.builder.graph, plan, moved_ranks)
        self._final_states: dict[int | None, list[Value]] = {}  # by node
        self._carried: dict[str, Value] = {}  # by the input that takes it at the next call
        self._part_inputs: dict[
            str, str
        ] = {}  # their names, by their keys among the graph's inputs
        self.part_results: dict[str, Passed] = {}
        self._own_states = self._states_with_one_scale() if recurrence is Recurrence.WHOLE else {}
        self._last = {s for s in self._own_states if ends.states or s in plan.kept}

    def _states_with_one_scale(self) -> dict[str, str]:
        """Their results, by argument. A doubtful pair counts if the caller has asked for states."""
        plan = self.plan
        given = {node.name: self.qparams[node.index] for node in plan.nodes if node.spec is None}
        return {
            argument: result
            for result, argument in plan.feedback.items()
            if (result in plan.states or self.ends.states)
            and given[argument] == self.qparams[plan.outputs[result]]
        }

    def run_input(self, node: PlanNode, x: Tensor) -> Tensor:
        io = "int" if node.name in self._last else self.ends.io
        if node.is_raw:  # the file takes what `forward` does
            io = "uint8" if x.dtype == torch.uint8 else "int"
        self._add_input(node.name, self.input_shapes[node.name], node, self.qparams[node.index], io)
        x = x.clone()
        self.masks.start(node.name, x)
        return x

    def _add_input(
        self, name: str, shape: Shape, node: PlanNode, qparams: QuantParams | None, io: str
    ) -> None:
        builder, order = self.builder, file_order(len(shape), self.lowered.moved_ranks)
        builder.scope, stored = name, qparams
        if qparams and io == "float":
            self._require_portable_rounding(node, "Export with io='int'.")
            stored = None
        elif qparams and io == "uint8":
            stored = _unsigned(name, qparams)
        plain = file_type(node.traced[0].dtype) if node.is_integer else "float32"
        tensor = builder.input(name, permuted(shape, order), stored, plain)
        if stored and stored.is_unsigned:
            tensor = builder.with_sign(tensor, False)
        self.lowered.values[node.index] = builder.convert(Value.stored(tensor, order), qparams)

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
        if layer := self._rescalings.to_lower(site, call):
            self._rescalings.release(site)
            self.builder.scope, start = node.name, len(nodes)
            try:
                if layer.op.is_mask:
                    self._lower_mask(node, layer)
                elif layer.op.data_operands(layer.settings) is not None:
                    with self.masks:
                        self._lower(node, layer)
                else:
                    self._lower(node, layer)
            except UnsupportedOp as reason:
                raise QatError(f"{node.name}: {reason} is not covered yet") from None
            self.lowered.nodes.setdefault(node.index, nodes[start:])
        if node.is_integer and node.moves_input:  # token numbers may become a mask
            return self.masks.run(
                "view", lambda x: call.op.compute(call._replace(operands=(x,))), call.operands, {}
            )
        result = call.op.compute_safely(call)
        if node.is_integer:
            self.masks.start_at(result, self.lowered.values[node.index])
        return result

    def _lower_mask(self, node: PlanNode, call: Call) -> None:
        """The op prepares its masks with PyTorch's functions, which the file then repeats."""
        with self.masks:
            call = self._mask_chains.continued(node, call)
            self._lower(node, call._replace(settings=call.settings._replace(inputs=self.masks)))

    def _lower(self, node: PlanNode, call: Call) -> None:
        assert node.spec is not None
        operands: list[Value | Tensor] = list(call.operands)
        for position, source in enumerate(node.inputs[: call.op.data_operands(call.settings)]):
            if source is not None:
                takes_integers = node.is_integer or (node.op and node.op.takes_integers)
                x = call.operands[position]
                operands[position] = self._value(self.plan.nodes[source], x, not takes_integers)
        if node.selected_state is not None:
            operands = [self._final_states[node.inputs[0]][node.selected_state]]
        own = [self.qparams[index] for index in (node.index, *(i for _, i in node.inner))]
        job = make_job(
            node.spec, call.settings, self.parameters(node, call), own, self.weight_state(node)
        )
        job, self.lowered.inner[node.index] = job._replace(masks=self.masks), job.inner
        names: list[str] = []
        if self.recurrence is Recurrence.CARRIED and node.is_stateful:
            names, operands[1:] = self._state_inputs(node, call, job)
        if self.recurrence is Recurrence.DEFERRED and node.is_stateful:
            given = [i is not None and self.plan.nodes[i].state == "given" for i in node.inputs[1:]]
            note = functools.partial(self.lowered.shapes.__setitem__, node.index)
            value, *final_states = lower_as_scan(
                self.builder, job, operands, node.shape, given, note
            )
        else:
            value, *final_states = lower_node(self.builder, job, operands)
        self.lowered.values[node.index], self._final_states[node.index] = value, final_states
        self._carried.update(zip(names, final_states, strict=False))

    def _value(self, node: PlanNode, x: Tensor, as_float: bool = False) -> Value:
        """The file computes a plain value only once something reads it."""
        if node.is_plain or (node.is_integer and as_float):
            return self.masks.value(x, "float32" if as_float else file_type(x.dtype))
        return self.lowered.values[node.index].reshaped(x.shape)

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

    def start_part(self, arguments: Mapping[str, Passed]) -> None:
        """From here on, these are the graph's inputs."""
        firsts = {each.node.index: name for name, each in reversed(list(arguments.items()))}
        for name, (node, shape) in arguments.items():
            if firsts[node.index] != name:
                continue
            key = node.name
            if node.spec is not None or shape != self.input_shapes[key]:
                key, qparams = f"{name} of a part", self.lowered.values[node.index].quantization
                self._add_input(key, shape, node, qparams, self.ends.io)
            self._part_inputs[key] = name

    def end_part(self, results: Mapping[str, Passed]) -> None:
        self.part_results = dict(results)

    def add_ends(self, argument_names: Sequence[str], results: Mapping[str, Tensor]) -> None:
        self._argument_names = argument_names
        outputs = self.part_results or {
            name: Passed(self.plan.nodes[index], tuple(results[name].shape))
            for name, index in self.plan.outputs.items()
        }
        if (
            self.recurrence is not Recurrence.WHOLE
        ):  # the file's own states replace those that forward returns
            outputs = {
                name: each for name, each in outputs.items() if not each.node.state
            } or outputs
        own = {
            result: argument
            for argument, result in self._own_states.items()
            if not self.part_results and outputs[result].shape == self.input_shapes[argument]
        }
        last = {result: argument for result, argument in own.items() if argument in self._last}
        chosen = _chosen(list(outputs), self.ends.outputs)
        publics = {r: p for p, r in (*_chosen(list(outputs), None).items(), *chosen.items())}
        order = sorted(last, key=lambda result: argument_names.index(last[result]))
        self.lowered.results = {p: r for p, r in chosen.items() if r not in last}
        self.lowered.results |= {publics[result]: result for result in order}
        self._argument_names = sorted(argument_names, key=lambda name: name in last.values())
        for public, name in self.lowered.results.items():
            node, shape = outputs[name]
            if node.is_plain:
                self.builder.scope = node.name
                self.lowered.values[node.index] = self._value(node, results[name])
            value = self.lowered.values[node.index].reshaped(shape)
            stays = name in last or (self.ends.io == "uint8" and self.lowered.is_widened(node))
            self._add_output(public, value, "int" if stays else self.ends.io)
            if name in own:
                self.lowered.own_states[own[name]] = public, name
        for name, value in self._carried.items():
            self.lowered.states[name] = f"next_{name}"
            self._add_output(f"next_{name}", value, "int")

    def stream(self, twin: Graph, frames: int | None) -> None:
        """Go on with a graph that streams. `twin` is this one for a longer sequence."""
        streamed, lowered = stream_graph(self.builder, twin, frames), self.lowered
        self.builder, graph = streamed.builder, streamed.builder.graph
        lowered.graph, lowered.frames = graph, streamed.frames
        lowered.time_axes = {name: x.axis for name, x in streamed.timed.items()}
        lowered.delays = {name: x.delay for name, x in streamed.timed.items()}
        outputs, graph.outputs = graph.outputs, {}
        for state, new in streamed.states.items():
            graph.inputs[state.name], lowered.states[state.name] = state, f"next_{state.name}"
            outputs[f"next_{state.name}"] = new
        for name, tensor in outputs.items():
            self.builder.scope = name
            self._set_output(name, tensor)

    def finish(self) -> Lowered:
        graph, faults = self.builder.graph, faults_to_avoid(self.ends.min_runtime_version)
        simplify(graph)
        may_roll = self.ends.rolls_loops and self.recurrence is Recurrence.WHOLE
        if may_roll and (
            turns := least_turns(self.plan, self.model.config.recurrent_lowering, faults)
        ):
            roll_loops(self.builder, turns)
        multiply_one_hot_rows(self.builder)
        replaced = avoid_faults(self.builder, faults)
        for nodes in self.lowered.nodes.values():
            nodes[:] = [new for node in nodes for new in replaced.get(node, [node])]
        self.lowered.fixed_inputs = fixed_inputs(graph, self.lowered.fitted_nodes())
        constraints = Constraints(RUNTIMES, faults)
        optimize(graph, constraints, self.ends.rolls_loops, self._variables())
        avoid_overwrites(graph)
        require_version(graph, self.ends.min_runtime_version)
        self._keep_read_inputs([*self._argument_names, *self.lowered.states])
        self.lowered.own_states = {
            name: each
            for name, each in self.lowered.own_states.items()
            if name in graph.inputs and _is_alike(graph.inputs[name], graph.outputs[each[0]])
        }
        if self.ends.outputs is not None:
            named = {name: graph.outputs[name] for name in self.lowered.results}
            if taken := sorted(named.keys() & {*graph.inputs, *self.lowered.states.values()}):
                raise QatError(f"the file has another {taken[0]!r}. Give the output a new name.")
            _name_tensors(graph, named, self.builder)
        return self.lowered

    def _variables(self) -> set[tflite.Tensor]:
        """The ends that the writer will keep inside the file."""
        graph, lowered = self.builder.graph, self.lowered
        pairs = lowered.states | {name: output for name, (output, _) in lowered.own_states.items()}
        ends = (t for old, new in pairs.items() for t in (graph.inputs[old], graph.outputs[new]))
        return set(ends) if self.ends.states == "internal" else set()

    def _keep_read_inputs(self, names: Sequence[str]) -> None:
        graph, readers = self.builder.graph, self.builder.graph.readers()
        keys = dict.fromkeys([*self._part_inputs, *names])
        read = [key for key in keys if key in graph.inputs and readers[graph.inputs[key]]]
        self.lowered.model_inputs = [key for key in read if key not in self._part_inputs]
        graph.inputs = {self._part_inputs.get(key, key): graph.inputs[key] for key in read}
        if len(graph.inputs) < len(read):
            name = next(n for n in self.lowered.model_inputs if n in self._part_inputs.values())
            raise QatError(
                f"a signature needs both its own argument {name!r} and the model's. Rename one."
            )
        if self._part_inputs:
            _name_tensors(graph, graph.inputs, self.builder)

    def _add_output(self, name: str, value: Value, io: str) -> None:
        builder = self.builder
        builder.scope = name
        tensor = builder.arrange(value, file_order(len(value.shape), self.lowered.moved_ranks))
        if io == "float":
            tensor = builder.requantize(tensor, None)
        elif io == "uint8" and tensor.quantization:
            tensor = builder.with_sign(tensor, _unsigned(name, tensor.q).is_unsigned)
        self._set_output(name, tensor)

    def _set_output(self, name: str, tensor: tflite.Tensor) -> None:
        graph = self.builder.graph
        if tensor.data is not None or tensor in (*graph.inputs.values(), *graph.outputs.values()):
            tensor = self.builder.own_copy(tensor)  # each end needs memory of its own
        graph.outputs[name] = tensor


def _is_alike(first: tflite.Tensor, second: tflite.Tensor) -> bool:
    return (first.dtype, first.quantization) == (second.dtype, second.quantization)


def _unsigned(name: str, qparams: QuantParams) -> QuantParams:
    if qparams.bits != 8:
        raise QatError(
            f"{name} is int{qparams.bits}, which uint8 cannot hold. Export with io='int'."
        )
    return qparams.with_sign(True)


def _chosen(results: Sequence[str], wanted: Mapping[str, str] | None) -> dict[str, str]:
    """The results to export, by their names in the file."""
    usual = {r: r if r and not r[0].isdigit() else f"output_{i}" for i, r in enumerate(results)}
    if wanted is None:
        return {public: result for result, public in usual.items()}
    chosen: dict[str, str] = {}
    for key, name in wanted.items():
        found = [r for r in results if key in (r, usual[r])][:1]
        found = found or [r for r in results if r.startswith(f"{key}.")]  # a tuple or dict
        if not found:
            raise QatError(
                f"outputs matches nothing: {unknown_name('output', key, usual.values())}"
            )
        for result in found:
            inner = "" if key in (result, usual[result]) else result.removeprefix(key)
            public = f"{name}{inner}" if name else usual[result]
            if public in chosen or result in chosen.values():
                raise QatError(f"outputs has {public if public in chosen else key!r} twice")
            chosen[public] = result
    return chosen


def _name_tensors(graph: Graph, names: Mapping[str, tflite.Tensor], builder: Builder) -> None:
    """Not every program reads the signature, so the tensors get these names too."""
    for tensor in graph.tensors():
        if tensor.name in names:
            tensor.name = builder.unique(f"{tensor.name}/before")
    for name, tensor in names.items():
        tensor.name = name
