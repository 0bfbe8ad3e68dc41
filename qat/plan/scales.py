"""Each step's type and scale rule, and which steps must share one scale."""

from collections import defaultdict
from collections.abc import Iterable

from qat.config import Config
from qat.kernels.fake_quant import UNBOUNDED
from qat.numerics.scales import Format, Quantization
from qat.ops.activations import FixedRange
from qat.ops.base import OPS, Layer, Movement, Op, ScaleRule
from qat.ops.embedding import EMBEDDING
from qat.ops.exact import encode
from qat.ops.recurrent.cell import Kind, scale_kinds
from qat.ops.recurrent.layer import FINAL_STATE, Recurrent
from qat.ops.recurrent.packing import PACK
from qat.ops.shape import CONCATENATE, REQUANTIZE
from qat.plan.sites import Step


def assign_scales(
    steps: list[Step], range_names: list[str], outputs: Iterable[int], config: Config
) -> None:
    """Steps for the tensors inside recurrent layers, and for changes of type, are appended."""
    _Assigner(steps, range_names, set(outputs), config).run()


def _op(step: Step) -> Op | None:
    return OPS[step.layer.op] if step.layer else None


def _is_quantized(step: Step) -> bool:
    return step.layer is not None and step.layer.quantized


class _Assigner:
    def __init__(
        self, steps: list[Step], range_names: list[str], outputs: set[int], config: Config
    ) -> None:
        self.config = config
        self.steps, self.range_names, self.outputs = steps, range_names, outputs
        self.readers: dict[int | None, list[Step]] = defaultdict(list)
        for step in steps:
            for source in step.inputs:
                self.readers[source].append(step)
        self.groups = [[step] for step in steps]  # steps that share a scale share one list
        self.conversions: dict[int, Step] = {}
        self.states: dict[str, Step] = {}

    def run(self) -> None:
        steps = self.steps.copy()
        for step in steps:
            if isinstance(_op(step), Recurrent):
                self._type_given_states(step)
        for step in steps:
            if step.is_integer and step.layer:
                step.inputs = tuple(self._converted(index, step.layer, 8) for index in step.inputs)
            if step.is_integer or (step.layer is None and step.has_kind):
                continue
            if _is_quantized(step):
                self._assign(step)
            elif any(map(_is_quantized, self.readers[step.index])) or (
                step.layer is None and step.index in self.outputs
            ):
                self._observe(step)
        for step in steps:
            self._trace_state(step)
        for group in {id(group): group for group in self.groups}.values():
            ranges = tuple(sorted({member.observes for member in group if member.observes}))
            for member in group:
                member.ranges = ranges

    def _origin(self, step: Step) -> list[Step]:
        """The steps back to the first that does more than move values."""
        way = [step]
        while isinstance(_op(step), Movement) and _op(step) is not FINAL_STATE:
            assert step.inputs[0] is not None
            way.append(step := self.steps[step.inputs[0]])
        return way

    def _type_given_states(self, step: Step) -> None:
        """An argument that is an initial state has the state's type and range."""
        assert step.layer is not None
        for source, (name, kind) in zip(
            step.inputs[1:], scale_kinds(step.layer).items(), strict=False
        ):
            way = [] if source is None else self._origin(self.steps[source])
            if way and way[-1].layer is None and not way[-1].state:
                way[-1].state = "given"
                if _is_quantized(step) and all(map(_is_quantized, way[:-1])):
                    self._make_state(way[-1], f"{step.name} {name}", kind)

    def _trace_state(self, step: Step) -> None:
        kinds = {"" if source is None else self.steps[source].state for source in step.inputs}
        if _op(step) is FINAL_STATE:
            step.state = "final"
        elif len(kinds) == 1 and (isinstance(_op(step), Movement) or _op(step) is CONCATENATE):
            step.state = kinds.pop()

    def _make_state(self, step: Step, name: str, kind: Kind) -> None:
        """Every call of a layer has the same state ranges, or a state could not be passed on."""
        step.rounds = True
        if isinstance(kind, Quantization):
            step.fixed = kind
        else:
            step.format, step.observes = kind, name
            self._join(step, self.states.setdefault(name, step))

    def _observe(self, step: Step) -> None:
        step.observes, step.rounds = self.range_names[step.index], True
        step.format = Format.plain(self._wanted_bits(step))

    def _append(self, name: str) -> Step:
        self.steps.append(Step(len(self.steps), name, is_implied=True))
        self.groups.append([self.steps[-1]])
        return self.steps[-1]

    def _converted(self, index: int | None, like: Layer, bits: int) -> int | None:
        if index is None or self.steps[index].is_integer or self.steps[index].bits == bits:
            return index
        if index not in self.conversions:
            step = self.conversions[index] = self._append(f"{self.steps[index].name}/int{bits}")
            step.layer = Layer(REQUANTIZE.name, (), UNBOUNDED, None, True, True, like.target)
            step.encoded_layer, step.inputs = encode(step.layer), (index,)
            step.observes, step.rounds = f"{self.range_names[index]} as int{bits}", True
            step.format = Format.plain(bits)
        return self.conversions[index].index

    def _wanted_bits(self, step: Step) -> int:
        """An input, or a float layer's output, has the widest type that is asked of its readers."""
        if step.layer and step.layer.quantized:
            return 8 if _op(step) is EMBEDDING else step.layer.bits  # its table is its weights
        wanted = [r.layer.bits for r in self.readers[step.index] if r.layer and r.layer.quantized]
        return max(wanted, default=int(self.config.activations.removeprefix("int")))

    def _assign(self, step: Step) -> None:
        layer, op = step.layer, _op(step)
        assert layer is not None
        assert op is not None
        if isinstance(op, Recurrent):
            self._assign_recurrent(step, layer)
        elif op is FINAL_STATE:
            head = self._origin_of_state(step)
            self._share(step, [self.steps[(head.index, *head.inner)[layer.settings[0]]]])
        elif isinstance(op, Movement):
            self._share(step, self._sources(step))
            if op is PACK:
                self._observe_after_packing(step)
        else:
            if op is not CONCATENATE:
                step.inputs = tuple(
                    self._converted(index, layer, layer.bits) for index in step.inputs
                )
            step.encoded_layer = encode(layer)
            step.fixed = op.fixed_at(layer.bits) if self.config.fixed_output_ranges else None
            step.rounds = op.rounds or layer.bounds != UNBOUNDED
            for number, kind in enumerate(op.inner_formats):
                part = self._append(f"{step.name}/inner")
                part.format, part.observes = kind, f"{self.range_names[step.index]} inner {number}"
                step.inner += (part.index,)
            step.feeds_only_loss = (
                isinstance(op, FixedRange) and op.is_probability and not self.readers[step.index]
            )
            if op.rule is ScaleRule.SAME:
                self._share(step, self._sources(step) + [None] * op.adds_values(layer.settings))
            elif step.fixed is None:
                self._observe(step)

    def _origin_of_state(self, step: Step) -> Step:
        assert step.inputs[0] is not None
        return self.steps[step.inputs[0]]

    def _sources(self, step: Step) -> list[Step | None]:
        return [None if index is None else self.steps[index] for index in step.inputs]

    def _share(self, step: Step, sources: list[Step | None]) -> None:
        if sources[0] and len({source and source.kind for source in sources}) == 1:
            step.fixed, step.format = sources[0].fixed, sources[0].format
        else:  # operands of another kind are requantized, to a range that covers them
            self._observe(step)
        for source in sources:
            if source and not source.fixed and source.kind == step.kind:
                self._join(step, source)

    def _assign_recurrent(self, step: Step, layer: Layer) -> None:
        step.encoded_layer = encode(layer)
        if layer.form == "fused":
            step.inputs = self._converted(step.inputs[0], layer, 8), *step.inputs[1:]
        kinds = scale_kinds(layer)
        parts = [step, *(self._append(f"{step.name}/{name}") for name in list(kinds)[1:])]
        step.inner = tuple(part.index for part in parts[1:])
        for part, (name, kind) in zip(parts, kinds.items(), strict=True):
            self._make_state(part, f"{step.name} {name}", kind)
        for part, source in zip(parts, self._sources(step)[1:], strict=False):
            if source and isinstance(part.kind, Format) and source.kind == part.kind:
                self._join(part, source)

    def _observe_after_packing(self, step: Step) -> None:
        """What only goes to be packed is observed then, so that its padding is not."""
        *_, origin = way = self._origin(step)
        is_private = all(
            len(self.readers[s.index]) == 1 and s.index not in self.outputs for s in way[1:]
        )
        op = _op(origin)
        if (
            is_private
            and origin.observes
            and not (op and (op.takes_integers or isinstance(op, Recurrent)))
        ):
            step.observes, step.rounds = origin.observes, True
            origin.observes, origin.rounds = None, False

    def _join(self, first: Step, second: Step) -> None:
        smaller, larger = sorted((self.groups[first.index], self.groups[second.index]), key=len)
        if smaller is not larger:
            larger += smaller
            for member in smaller:
                self.groups[member.index] = larger
