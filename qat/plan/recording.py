"""Runs the model once, in float and in evaluation mode, and notes what it does."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qat.errors import QatError
from qat.ops.arithmetic import ADD
from qat.ops.base import SPELLINGS, Call, Op, Uncovered, is_composite, parse
from qat.ops.masking import BLOCKING, MASK
from qat.ops.norm import BATCH_NORM
from qat.ops.recurrent.layer import Recurrent
from qat.ops.recurrent.packing import PACK
from qat.ops.shape import INDEX_TYPES, TRANSPARENT
from qat.plan import stack
from qat.plan.dataflow import RANDOM, Labels, values_read
from qat.plan.masks import is_shortcut
from qat.plan.scope import Arguments, Interceptor, Scope, describe, evaluating
from qat.plan.structure import leaves, tensors_in

_ESCAPES = {
    *("item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__contains__"),
    *("__bool__", "__float__", "__int__", "__index__", "__array__", "__dlpack__"),
}
Address = tuple[str, str]  # a module's path and the name of its parameter or buffer


@dataclass(eq=False)
class Event:
    """An input, or one op on values that depend on an input."""

    name: str
    path: str = ""
    op: Op | None = None
    settings: tuple[Any, ...] = ()
    # A constant operand is the word "parameter" or "constant".
    operands: list[Event | str] = field(default_factory=list)
    # None for an absent one, and an empty address for one that is computed.
    parameters: list[Address | None] = field(default_factory=list)
    shape: tuple[int, ...] = ()
    operand_shapes: tuple[tuple[int, ...], ...] = ()
    is_integer: bool = False
    is_loss: bool = False
    is_plain: bool = False  # whether it comes from integer inputs alone, through no weights
    is_masking: bool = False
    mask: Event | None = None  # unless that is a constant
    problem: str | None = None
    way_out: str = ""
    source_line: str = ""
    stack: tuple[tuple[int, Any], ...] = ()

    @property
    def sources(self) -> list[Event]:
        return [operand for operand in self.operands if isinstance(operand, Event)]

    @property
    def is_input(self) -> bool:
        return not self.stack


@dataclass
class Visit:
    """A module's first call: its arguments, the events inside it, and how many calls there were."""

    arguments: dict[str, Event]
    span: slice
    calls: int = 1


@dataclass
class Recording:
    events: list[Event]
    outputs: dict[str, Event | None]  # None for a tensor that depends on no input
    visits: dict[str, Visit]
    # Reads of values that come from integer inputs alone: those inputs, and the refusal.
    escapes: list[tuple[set[Event], QatError]]
    leaks: bool


def record(root: Scope, arguments: Arguments, training_inputs: tuple[str, ...]) -> Recording:
    model = root.module
    with torch.inference_mode(False), torch.no_grad(), evaluating(model):
        buffers = [(b, b.clone()) for b in model.buffers() if not nn.parameter.is_lazy(b)]
        attributes = [(vars(module), vars(module).copy()) for module in model.modules()]
        recorder = _Recorder(root, training_inputs)
        try:
            result = recorder.intercept(recorder.enter, root, root.map(recorder.input, arguments))
            leaks = recorder.has_lent_images(result)
        finally:
            for buffer, before in buffers:
                if buffer.shape == before.shape and not buffer.equal(before):
                    buffer.data.copy_(before)
            for now, earlier in attributes:  # such as a state that forward keeps for its next call
                for key in earlier.keys() & now.keys():
                    if now[key] is not earlier[key] and any(
                        map(recorder.event_of, tensors_in(now[key]))
                    ):
                        now[key] = earlier[key]
        outputs = {}
        for name, leaf in leaves(result):
            if isinstance(leaf, Tensor):
                outputs[name] = recorder.event_of(leaf)
            elif not isinstance(leaf, (type(None), bool, int, float, str)):
                raise QatError(
                    f"forward returns a {type(leaf).__name__}. Return tensors, or tuples, lists, "
                    "dicts or dataclasses of them."
                )
    return Recording(recorder.events, outputs, recorder.visits, recorder.escapes, leaks)


def constant_kind(constant: Tensor) -> str:
    return "parameter" if isinstance(constant, nn.Parameter) else "constant"


class _Recorder(Interceptor):
    def __init__(self, root: Scope, training_inputs: tuple[str, ...]) -> None:
        super().__init__(root.owner)
        self.training_inputs = training_inputs
        self.events: list[Event] = []
        self.visits: dict[str, Visit] = {}
        self.escapes: list[tuple[set[Event], QatError]] = []
        # Each tensor's event, and the last write to its memory that the event includes.
        self._labels: Labels[tuple[Event, Event | None]] = Labels()
        # By memory address. Holding the tensor keeps the address from being used again.
        self._writes: dict[int, tuple[Event, Tensor]] = {}
        self._addresses: dict[Tensor, list[Address]] = {}
        self._paused = False
        for path, module in root.module.named_modules():
            own = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
            for name, tensor in own:
                self._addresses.setdefault(tensor, []).append((path, name))

    def input(self, name: str, tensor: Tensor) -> Tensor:
        event = Event(name, shape=tuple(tensor.shape), is_integer=not tensor.is_floating_point())
        event.is_loss = is_training_input(name, self.training_inputs)
        event.is_plain = event.is_integer
        if event.is_integer and tensor.dtype not in INDEX_TYPES:
            event.problem = f"the input {name!r} is {tensor.dtype}, and not float, int32 or int64"
        self.events.append(event)
        copy = tensor.clone()  # `forward` may write to its input
        self._label(copy, event)
        return copy

    def enter(self, scope: Scope, arguments: Arguments) -> Any:
        if scope.path in self.visits:
            self.visits[scope.path].calls += 1
            return super().enter(scope, arguments)
        self._paused = True  # our own look-ups are no ops of the model
        found = {n: self.event_of(x) for n, x in scope.leaves(arguments) if isinstance(x, Tensor)}
        self._paused = False
        start = len(self.events)
        visit = Visit({name: event for name, event in found.items() if event}, slice(0))
        self.visits[scope.path] = visit
        result = super().enter(scope, arguments)
        visit.span = slice(start, len(self.events))
        return result

    def has_lent_images(self, result: Any) -> bool:
        """Whether anything but the result still holds a feature map, or a view of one."""
        ours = [*tensors_in(result), *(x for _, x in self._writes.values())]
        known = {id(base) for x in ours for base in (x, x._base)}
        return any(x.dim() > 2 and id(x) not in known for x in self._labels.alive())

    def event_of(self, tensor: Tensor) -> Event | None:
        event, known_write = self._labels.get(tensor) or (None, None)
        write = self._last_write(tensor)
        if write is known_write or write is None:
            return event
        stale = self._add(write.name, [write], f"{write.name} writes in place through a view")
        stale.path, stale.source_line = write.path, write.source_line
        return stale

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        if is_shortcut(func):
            return False
        if is_composite(func, args, kwargs):
            return self.expand(func, args, kwargs)
        name, call, problem = name_of(func), None, None
        if func in SPELLINGS:
            try:
                call = parse(func, args, kwargs)
            except Uncovered as reason:
                problem = f"{name} {reason} is not covered yet"
        read = (
            tensors_in((call.operands, call.parameters))
            if call
            else values_read(func, args, kwargs)
        )
        if call and call.op is MASK and not self.event_of(call.operands[0]):
            call, read = None, values_read(func, args, kwargs)  # it is making a mask
        known = {tensor: event for tensor in read if (event := self.event_of(tensor))}
        if not known and func not in RANDOM:
            return func(*args, **kwargs)
        if name in _ESCAPES:
            self._check_escape(name, known)

        versions = [(t, t._version) for t in tensors_in((args, kwargs)) if not t.is_inference()]
        shapes = tuple(tuple(x.shape) for x in call.operands) if call else ()
        is_packing = call is not None and call.op is PACK
        result = (
            PACK.compute(PACK.at_full_length(call))
            if call and is_packing
            else func(*args, **kwargs)
        )
        if call and call.op is TRANSPARENT and not call.settings[0]:
            if known[call.operands[0]].is_integer != result.is_floating_point():
                self._label(result, known[call.operands[0]])
                return result
            call, problem = None, f"{name} of integers to float is not covered yet"
        written = [tensor for tensor, version in versions if tensor._version != version]
        results = tensors_in(result)[: 1 if call else None]
        if not results and not written:
            return result

        if func in RANDOM or (call and call.op is TRANSPARENT):
            call, problem = None, f"{name} is random even in eval mode, which a file cannot be"
        event = self._add(name, [*known.values()], problem or f"{name} is not covered yet")
        first = (results or written)[0]
        event.shape, event.operand_shapes = tuple(first.shape), shapes
        event.is_integer = not first.is_floating_point()
        if call:
            self._describe_call(event, call, known)
        for tensor in written:
            self._writes[_address_of(tensor)] = event, tensor
        for tensor in *results, *written:
            self._label(tensor, event)
        return result

    def _describe_call(self, event: Event, call: Call, known: dict[Tensor, Event]) -> None:
        event.is_plain &= not call.op.has_weights
        if (mask := self._mask_of(call, known)) is not None:
            event.is_masking, event.mask = True, self.event_of(mask)
            known = {x: source for x, source in known.items() if x is not mask}
        if any(parameter in known for parameter in call.parameters):
            event.problem = f"{event.name} with weights that depend on the input is not covered yet"
        elif not call.op.takes_integers and any(source.is_integer for source in known.values()):
            event.problem = f"{call.op.name} of integers is not covered yet"
        elif isinstance(call.op, Recurrent) and call.operands[0] not in known:
            event.problem = f"{call.op.name} of an input that is a constant is not covered yet"
        elif not all(
            x in known or x is mask or x.is_meta or x.isfinite().all() for x in call.operands
        ):
            event.problem = (
                f"{call.op.name} with a constant that holds NaN or infinity has no range"
            )
        elif call.op is BATCH_NORM and call.settings[1]:
            event.problem = "batch_norm uses the batch's statistics even in eval mode"
        else:
            event.op, event.problem = call.op, None
            event.settings = call.op.site_settings(call)
            event.operands = [known.get(x) or constant_kind(x) for x in call.operands]
            event.parameters = [None if p is None else self._address(p) for p in call.parameters]

    def _mask_of(self, call: Call, known: dict[Tensor, Event]) -> Tensor | None:
        """A mask that is applied, or the term of a sum that is plainly meant as one."""
        if call.op is MASK:
            return call.extra
        if call.op is not ADD or all(source.is_plain for source in known.values()):
            return None
        for x in call.operands:
            if x.is_floating_point() and (
                known[x].is_plain if x in known else (x <= BLOCKING).any()
            ):
                return x
        return None

    def _address(self, tensor: Tensor) -> Address:
        addresses = self._addresses.get(tensor, [("", "")])
        return next((address for address in addresses if address[0] == self.path), addresses[0])

    def _add(self, name: str, sources: list[Event], problem: str) -> Event:
        frames = stack.frames_up_to(record.__code__)
        event = Event(name, self.path, operands=[*sources], problem=problem)
        event.is_loss = any(source.is_loss for source in sources)
        event.is_plain = bool(sources) and all(source.is_plain for source in sources)
        event.stack = tuple(
            (id(f.f_code), stack.positions(f.f_code)[f.f_lasti // 2])
            for f in frames
            if f.f_code.co_filename != __file__
        )
        event.source_line = stack.source_line(frames)
        self.events.append(event)
        return event

    def _last_write(self, tensor: Tensor) -> Event | None:
        write = self._writes.get(_address_of(tensor)) if self._writes else None
        return write[0] if write else None

    def _label(self, tensor: Tensor, event: Event) -> None:
        self._labels.set(tensor, (event, self._last_write(tensor)))

    def _check_escape(self, name: str, known: dict[Tensor, Event]) -> None:
        frames = stack.frames_up_to(record.__code__)
        if any(event.is_loss for event in known.values()) or stack.in_hook(frames):
            return
        error = QatError(
            f"{describe(self.path)} reads a tensor's value with {name}{stack.source_line(frames)}. "
            "A file cannot follow control flow or Python code that depends on the data. Compute it "
            "with tensor ops, or, if it is only a check, move it to a hook or under "
            "`if self.training`."
        )
        origins = set(known.values())
        for event in reversed(self.events):
            origins.update(event.sources if event in origins else ())
        if not all(event.is_integer for event in origins):
            raise error
        self.escapes.append((origins, error))


def is_training_input(name: str, training_inputs: tuple[str, ...]) -> bool:
    return any(part in training_inputs for part in name.split("."))


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", repr(function))
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def _address_of(tensor: Tensor) -> int:
    has_memory = tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
    return (has_memory and tensor.untyped_storage().data_ptr()) or id(tensor)
