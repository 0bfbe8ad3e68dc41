"""Runs the model once, in float and in evaluation mode, and notes what it does."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qat.core.fallbacks import find_fallback
from qat.core.op import INDEX_TYPES, RAW_TYPES, Call, is_real
from qat.core.powers import are_fixed_gains
from qat.core.registry import decomposes
from qat.core.signatures import tensors_of
from qat.errors import QatError
from qat.graph.borders import BorderTracer
from qat.graph.masking import has_computed_weights, makes_mask, masking_of
from qat.graph.origins import ConstantOrigins
from qat.graph.partial_writes import depends_on_partial_writes, through_a_view
from qat.graph.plain import as_plain, is_plain_call, kind_of_node, may_take_mask, read_by
from qat.graph.problems import parsed, problem_of
from qat.graph.trace import (
    COMPUTED,
    Address,
    Place,
    Problem,
    Trace,
    TraceNode,
    Visit,
    constant_kind,
    is_training_input,
)
from qat.intercept import stack
from qat.intercept.borders import Border, replay_of
from qat.intercept.containers import NAMESPACES, PLAIN
from qat.intercept.forward import (
    Arguments,
    Interceptor,
    PatchedForward,
    describe,
    evaluating,
    kept_names,
)
from qat.intercept.pytrees import leaves, objects_in, only_tensors, tensors_in
from qat.intercept.snapshot import Snapshot, module_state, taken_back
from qat.intercept.tags import RANDOM, READS_METADATA, TensorTags, name_of, values_read
from qat.intercept.views import ViewWrites
from qat.tflite.layout import Shape
from qat.torch_compat.functions import is_mask_shortcut
from qat.torch_compat.tensors import base_of, write_count

# These hand a tensor's value to Python, where it cannot be followed.
_ESCAPES = {
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__contains__"),
    *("__bool__", "__float__", "__int__", "__index__", "__array__", "__dlpack__"),
}


def trace(root: PatchedForward, arguments: Arguments, training_inputs: tuple[str, ...]) -> Trace:
    first = _trace(root, arguments, training_inputs, None)
    if depends_on_partial_writes(first):
        return _trace(root, arguments, training_inputs, ViewWrites())
    return first


def _trace(
    root: PatchedForward,
    arguments: Arguments,
    training_inputs: tuple[str, ...],
    views: ViewWrites | None,
) -> Trace:
    with torch.inference_mode(False), torch.no_grad(), evaluating(root.module):
        tracer = Tracer(root, training_inputs)
        tracer.views = views
        given = root.map(tracer.input, arguments)
        inputs, before = only_tensors(root.leaves(given)), Snapshot(root.module, given)
        counts = {name: write_count(x) for name, x in inputs.items()}
        try:
            result = tracer.intercept(tracer.enter, root, given)
            retains_activations = tracer.retains_activations((result, inputs))
            if tracer.borders is None or replay_of(arguments):
                border, (outputs, shapes) = None, _outputs(tracer, result, arguments)
            else:
                border, outputs, shapes = _outputs_at_border(
                    tracer, tracer.borders, result, arguments
                )
            written = {
                name: tracer.node_of(x)
                for name, x in only_tensors(root.leaves(given)).items()
                if name in inputs and (x is not inputs[name] or write_count(x) != counts[name])
            }
            holders = tracer.holders(root.module)
            writes_through_views = any(map(tracer.is_written_through_view, inputs.values()))
        finally:
            changes_state = before.restore()
    kept = {name: tracer.visits[""].arguments[name] for name in kept_names(arguments)}
    for visit in tracer.visits.values():  # a submodule that is called directly has them too
        visit.arguments.update(kept)
    return Trace(
        tracer.nodes,
        outputs,
        tracer.visits,
        tracer.escapes,
        retains_activations or views is not None,  # its views must keep their memory
        shapes,
        changes_state or bool(written),
        written,
        writes_through_views,
        tuple(root.names),
        writes_parts=views is not None,
        fallbacks=tracer.fallbacks,
        border=border,
        kept=tuple(kept),
        holders=holders,
    )


def _outputs(
    tracer: "Tracer", result: Any, arguments: Arguments
) -> tuple[dict[str, TraceNode | None], dict[str, Shape]]:
    """The node and the shape of each result. An object may come back if its kind went in."""
    known = *NAMESPACES, *map(type, objects_in(arguments))
    tensors = only_tensors(leaves(result))
    others = [x for _, x in leaves(result) if not isinstance(x, (Tensor, *PLAIN))]
    objects = objects_in(result)
    given_back = {id(x) for o in objects if type(o) in known for _, x in leaves(o)}
    given_back |= {id(x) for o in objects if type(o) in known for x in objects_in(o)}
    if unknown := [x for x in (*objects, *others) if id(x) not in given_back]:
        raise QatError(
            f"forward returns a {type(unknown[0]).__name__}. Return tensors, or tuples, lists, "
            "dicts, dataclasses or namespaces of them."
        )
    nodes = {name: tracer.node_of(x) for name, x in tensors.items()}
    if any(tensors[name].is_complex() for name, node in nodes.items() if node and not node.is_loss):
        raise QatError("forward returns a complex tensor. Return torch.view_as_real of it.")
    return nodes, {name: tuple(x.shape) for name, x in tensors.items()}


def _outputs_at_border(
    tracer: "Tracer", borders: BorderTracer, result: Any, arguments: Arguments
) -> tuple[Border, dict[str, TraceNode | None], dict[str, Shape]]:
    tensors = only_tensors(leaves(result))
    outputs, border = borders.finish(tensors, kept_names(arguments))
    inputs = (node for node in tracer.nodes if node.name in border.inputs and node.is_input)
    tracer.visits[""].arguments.update({node.name: node for node in inputs})
    return border, outputs, {**borders.shapes, **{n: tuple(x.shape) for n, x in tensors.items()}}


class Tracer(Interceptor):
    def __init__(self, root: PatchedForward, training_inputs: tuple[str, ...]) -> None:
        super().__init__(root.owner)
        self.training_inputs = training_inputs
        self.nodes: list[TraceNode] = []
        self.visits: dict[str, Visit] = {}
        self.escapes: list[tuple[set[TraceNode], QatError]] = []
        # Each tensor's node, and the last write to its memory that the node includes.
        self._tags: TensorTags[tuple[TraceNode, TraceNode | None]] = TensorTags()
        # By memory address. Holding the tensor keeps the address from being used again.
        self._writes: dict[int, tuple[TraceNode, Tensor]] = {}
        self._addresses: dict[Tensor, list[Address]] = {}
        self._origins = ConstantOrigins(self._addresses)
        self._paused = False
        self.fallbacks: dict[Place, set[int]] = {}
        self._open: list[tuple[Place, int]] = []  # the running fallbacks, with their first nodes
        self.borders = self._border_tracer(root)
        for path, module in root.module.named_modules():
            own = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
            for name, tensor in own:
                self._addresses.setdefault(tensor, []).append((path, name))

    def _border_tracer(self, root: PatchedForward) -> Any:
        zones = root.owner.zones
        return zones and BorderTracer(self, zones, lambda f: name_of(f) in _ESCAPES)

    def ends_of_call(self, root: PatchedForward, arguments: Arguments) -> list[TraceNode]:
        """Trace one more call, in which the tensors of earlier ones are still known."""
        self.borders = self._border_tracer(root)
        with taken_back(None, given := root.map(self.input, arguments)):
            result = self.intercept(self.enter, root, given)
            ends = [self.node_of(x) for x in tensors_in(result)]
            if self.borders and not replay_of(arguments):
                ends = [*_outputs_at_border(self, self.borders, result, arguments)[1].values()]
        return [node for node in ends if node and not node.is_loss]

    def holders(self, model: nn.Module) -> frozenset[tuple[str, str]]:
        """The attributes and buffers that hold a value of this call."""
        return frozenset(
            (path, name)
            for path, module in model.named_modules()
            for name, value in module_state(module).items()
            if any(self._tags.get(x) or self._last_write(x) for x in tensors_in(value))
        )

    def input(self, name: str, tensor: Tensor) -> Tensor:
        copy = tensor.clone()  # `forward` may write to its input
        node = self.start(name, copy)
        if self.borders:
            self.borders.note_input(copy, node)
        return copy

    def cross_inwards(self, path: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.borders.inwards(path, tensors)

    def cross_outwards(self, path: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        self.borders.outwards(path, tensors)
        return {}

    def is_weight(self, tensor: Tensor) -> bool:
        return tensor in self._addresses

    def start(self, name: str, tensor: Tensor, is_loss: bool = False) -> TraceNode:
        is_integer, problem = not is_real(tensor), None
        if is_integer and tensor.dtype not in (*INDEX_TYPES, torch.bool):
            problem = Problem(
                f"the input {name!r} is {tensor.dtype}, and not float, bool or an integer",
                "Convert that input before the call.",
            )
        node = TraceNode(
            len(self.nodes),
            name,
            shape=tuple(tensor.shape),
            dtype=tensor.dtype,
            is_integer=is_integer,
            raw_qparams=RAW_TYPES.get(tensor.dtype),
            is_loss=is_loss or is_training_input(name, self.training_inputs),
            from_integers=is_integer,
            problem=problem,
        )
        self.nodes.append(node)
        self.tag(tensor, node)
        return node

    def enter(self, forward: PatchedForward, arguments: Arguments) -> Any:
        self.settled(arguments)
        if visit := self.visits.get(forward.path):
            visit.calls += 1
            result = super().enter(forward, arguments)
        else:
            visit = Visit(self._nodes_of(forward.leaves, arguments), slice(0))
            self.visits[forward.path], start = visit, len(self.nodes)
            result = super().enter(forward, arguments)
            visit.span = slice(start, len(self.nodes))
        visit.results.update(node.position for node in self._nodes_of(leaves, result).values())
        return result

    def _nodes_of(self, named: Callable[[Any], Any], values: Any) -> dict[str, TraceNode]:
        self._paused = True  # our own look-ups are not ops of the model
        found = {name: self.node_of(x) for name, x in named(values) if isinstance(x, Tensor)}
        self._paused = False
        return {name: node for name, node in found.items() if node}

    def retains_activations(self, result: Any) -> bool:
        """Whether anything but the result still holds a feature map, or a view of one."""
        ours = [*tensors_in(result), *(x for _, x in self._writes.values())]
        known = {id(base) for x in ours for base in (x, base_of(x))}
        return any(x.dim() > 2 and id(x) not in known for x in self._tags.alive())

    def is_written_through_view(self, tensor: Tensor) -> bool:
        return (
            _address_of(tensor) in self._writes
            and self._writes[_address_of(tensor)][1] is not tensor
        )

    def node_of(self, tensor: Tensor) -> TraceNode | None:
        tensor = tensor if self.views is None else self.views.stand_in(tensor)
        node, known_write = self._tags.get(tensor) or (None, None)
        write = self._last_write(tensor)
        if write is known_write or write is None:
            return node
        stale = self._new_node(write.name, [write], through_a_view(write))
        self.nodes.append(replace(stale, path=write.path, source_line=write.source_line))
        return self.nodes[-1]

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        if self.is_outside:
            return self.borders.follow(func, args, kwargs)
        if is_mask_shortcut(func):  # or the file would lack the mask
            return False
        if decomposes(func, args, kwargs):
            return self.decompose(func, args, kwargs)
        name, (call, problem) = name_of(func), parsed(func, args, kwargs)
        lacks_op = not problem.fault if call is None else has_computed_weights(call, self.node_of)
        if lacks_op and (body := self._fallback(func, args, kwargs, call is not None)):
            try:
                return self._run_fallback(func, body, tensors_of(args, kwargs))
            except (RuntimeError, LookupError, TypeError, ValueError) as error:
                # It matters only if the function itself works, and reaches an output.
                call, problem = None, problem._replace(fault=error)
        is_plain = is_plain_call(func, args, kwargs, call, lambda x: kind_of_node(self.node_of(x)))
        if is_plain:
            call, read = None, read_by(func, args, kwargs, call)
        elif call and not makes_mask(call, self.node_of):
            read = tensors_in((call.operands, call.parameters))
        else:
            call, read = None, values_read(func, args, kwargs)
        known = {tensor: node for tensor in read if (node := self.node_of(tensor))}
        if not known and func not in RANDOM:
            return self._origins.follow(func, args, kwargs, func(*args, **kwargs))
        if name in _ESCAPES:
            self._check_escape(name, known)

        counts = [(t, write_count(t)) for t in tensors_in((args, kwargs)) if not t.is_inference()]
        shapes = tuple(tuple(x.shape) for x in (call.operands if call else known))
        if call and call.op.takes_lengths:
            result = call.op.compute(call.op.at_full_length(call))
        else:
            result = func(*args, **kwargs)
        if call and (unsupported := problem_of(call, name, known, result)):
            call, problem = None, unsupported
        if call and call.op.is_alias:
            self.tag(result, known[call.operands[0]])
            return result
        written = [tensor for tensor, count in counts if write_count(tensor) != count]
        results = tensors_in(result)[: 1 if call else None]
        if not results and not written:
            return result

        masking = masking_of(call, known, self.node_of) if call else None
        first = (results or written)[0]
        node = replace(
            self._new_node(name, [*known.values()], problem),
            shape=tuple(first.shape),
            operand_shapes=shapes,
            dtype=first.dtype,
            is_integer=not (is_real(first) or first.is_complex()),
            masking=masking,
        )
        node = as_plain(node, (args, kwargs), known) if is_plain else node
        self.nodes.append(node := _as_step(self._with_call(node, call, known) if call else node))
        for tensor in written:
            self._writes[_address_of(tensor)] = node, tensor
        for tensor in *results, *written:
            self.tag(tensor, node)
        return result

    def _fallback(
        self, function: Any, args: Any, kwargs: Any, is_covered: bool
    ) -> Callable[[], Any] | None:
        if function in READS_METADATA or function in RANDOM or name_of(function) in _ESCAPES:
            return None
        known = {x: node for x in values_read(function, args, kwargs) if (node := self.node_of(x))}
        masks = {x for x, node in known.items() if node.from_integers or node.is_plain}
        data = set(filter(is_real, known)) - (masks if may_take_mask(function) else set())
        if not data or any(node.is_loss for node in known.values()):
            return None
        is_data = [x in data for x in tensors_of(args, kwargs)]
        return find_fallback(function, args, kwargs, is_data, is_covered)

    def _run_fallback(self, function: Any, body: Callable[[], Any], given: list[Tensor]) -> Any:
        counts = [(x, write_count(x)) for x in given if not x.is_inference()]
        self._open.append(((self.path, function), len(self.nodes)))
        try:
            with self:
                result = body()
        finally:
            place, _ = self._open.pop()
        for x, count in counts:
            if write_count(x) != count and (node := self.node_of(x)):
                self._writes[_address_of(x)] = node, x
                self.tag(x, node)
        made = self.fallbacks.setdefault(place, set())
        made.update(node.position for x in tensors_in(result) if (node := self.node_of(x)))
        return result

    def _with_call(self, node: TraceNode, call: Call, known: dict[Tensor, TraceNode]) -> TraceNode:
        op, data = call.op, list(call.operands)
        if node.masking and node.masking.position is not None:  # to the plan, a mask is a constant
            known = {x: source for x, source in known.items() if source is not node.masking.source}
            data = []
        node = replace(node, from_integers=node.from_integers and not op.has_weights)
        if any(parameter in known for parameter in call.parameters):
            text = f"{node.name} with weights that depend on the input is not covered yet"
        elif node.is_integer and not (op.takes_integers or op.returns_indices or op.has_indices):
            text = f"{op.name} of integers is not covered yet"
        elif not all(x in known or x.is_meta or x.isfinite().all() for x in data):
            text = f"{op.name} with a constant that holds NaN or infinity has no range"
        else:
            return replace(
                node,
                op=op,
                settings=op.static_settings(call.settings),
                operands=tuple(known.get(x) or constant_kind(x) for x in call.operands),
                parameters=tuple(None if p is None else self._address(p) for p in call.parameters),
                constants=self._origins.of(call),
                own_shapes=tuple(map(self._origins.own_shape, call.operands)),
                has_fixed_gains=are_fixed_gains(
                    [x for x in tensors_in((call.operands, call.parameters)) if x not in known]
                ),
                weight_shape=next((tuple(p.shape) for p in call.parameters if p is not None), None),
                problem=None,
            )
        return replace(node, problem=Problem(text))

    def _address(self, tensor: Tensor) -> Address:
        addresses = self._addresses.get(tensor, [COMPUTED])
        return next((address for address in addresses if address[0] == self.path), addresses[0])

    def _new_node(self, name: str, sources: list[TraceNode], problem: Problem) -> TraceNode:
        frames = stack.frames_up_to(trace.__code__)
        calls = [
            (id(f.f_code), stack.positions(f.f_code)[f.f_lasti // 2])
            for f in frames
            if f.f_code.co_filename != __file__
        ]
        # A fallback's steps may all be called from one line, but are no turns of a loop.
        steps = [(0, len(self.nodes) - start) for _, start in self._open]
        return TraceNode(
            len(self.nodes),
            name,
            self.path,
            operands=tuple(sources),
            is_loss=any(source.is_loss for source in sources),
            from_integers=bool(sources) and all(source.from_integers for source in sources),
            problem=problem,
            source_line=stack.source_line(frames),
            stack=(*steps, *calls),
            fallbacks=tuple(place for place, _ in self._open),
        )

    def _last_write(self, tensor: Tensor) -> TraceNode | None:
        write = self._writes.get(_address_of(tensor)) if self._writes else None
        return write[0] if write else None

    def tag(self, tensor: Tensor, node: TraceNode) -> None:
        self._tags.set(tensor, (node, self._last_write(tensor)))

    def _check_escape(self, name: str, known: dict[Tensor, TraceNode]) -> None:
        frames = stack.frames_up_to(trace.__code__)
        if any(node.is_loss for node in known.values()) or stack.in_hook(frames):
            return
        error = QatError(
            f"{describe(self.path)} reads a tensor's value with {name}{stack.source_line(frames)}. "
            "A file cannot follow control flow or Python code that depends on the data. Compute it "
            "with tensor ops, or, if it is only a check, move it to a hook or under "
            "`if self.training`."
        )
        origins = set(known.values())
        for node in reversed(self.nodes):
            origins.update(node.sources if node in origins else ())
        if not all(node.is_integer or node.raw_qparams for node in origins):
            raise error
        self.escapes.append((origins, error))


def _as_step(node: TraceNode) -> TraceNode:
    """A fallback's step is named as the user's call, which is what runs on the way to a mask."""
    if not node.fallbacks or node.is_integer:
        return node
    name, problem = name_of(node.fallbacks[0][1]), node.problem
    problem = problem and problem._replace(text=f"{problem.text}, as a step of {name}")
    return replace(node, name=name, problem=problem)


def _address_of(tensor: Tensor) -> int:
    has_memory = tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
    return (has_memory and tensor.untyped_storage().data_ptr()) or id(tensor)
