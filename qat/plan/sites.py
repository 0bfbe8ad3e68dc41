"""A plan: what each call site is, and the steps that the sites add up to."""

from dataclasses import dataclass, field
from typing import Any

from qat.numerics.scales import Format, Quantization
from qat.ops.base import OPS, Layer, Op
from qat.plan.recording import Address

# Module path, op, settings, and for each operand the site that made it or a word for a constant.
SiteKey = tuple[str, str, tuple[Any, ...], tuple[int | str, ...]]


@dataclass
class Step:
    """An input, or a layer with all that is folded and fused into it. It ends in one tensor."""

    index: int
    name: str
    layer: Layer | None = None
    encoded_layer: str = ""
    inputs: tuple[int | None, ...] = ()  # steps, with None for a constant
    norm: tuple[Address | None, ...] = ()

    # The output's quantization: fixed, or over the union of some ranges, or neither if it is float.
    fixed: Quantization | None = None
    format: Format = Format.INT8
    ranges: tuple[str, ...] = ()
    observes: str | None = None  # the range that the output feeds
    rounds: bool = False  # whether training must round the output
    feeds_only_loss: bool = False  # a probability that no other step reads
    is_integer: bool = False  # such as token numbers

    # A step with no site: a change of type, or one of a recurrent layer's `inner` tensors.
    is_implied: bool = False
    inner: tuple[int, ...] = ()
    state: str = ""  # "given" or "final" for a recurrent state on its way in or out

    @property
    def kind(self) -> Format | Quantization:
        return self.fixed or self.format

    @property
    def bits(self) -> int:
        return self.kind.bits

    @property
    def weights_name(self) -> str | None:
        """The name under which the step of its weights may be learned."""
        return f"{self.name} weights" if self.layer and self.layer.clips_weights else None

    @property
    def has_kind(self) -> bool:
        return self.fixed is not None or self.observes is not None


@dataclass
class Site:
    index: int
    key: SiteKey
    step: Step
    first: bool
    last: bool


@dataclass
class Entry:
    """What a call of one module covers: its arguments' sites by name, and the sites inside it."""

    arguments: dict[str, int]
    sites: list[int]
    calls: int


@dataclass
class Plan:
    steps: list[Step]
    sites: list[Site]
    outputs: dict[str, int]  # steps, by the name of the result
    left_out: list[str]  # results that are losses or constants
    entries: dict[str, Entry]
    # Sites with one key, in order of their calls. None stands for a call that reaches no output.
    by_key: dict[SiteKey, list[Site | None]]
    by_place: dict[tuple[str, str], list[Site]]
    leaks: bool  # whether the model keeps a tensor from inside its call
    may_loop: bool  # in Python, and so perhaps over the first axis

    # Learned in training: the ways of reaching a site that are training-only reuses of it.
    declined: set[tuple[Any, ...]] = field(default_factory=set, compare=False)
    departures: set[Any] = field(default_factory=set, compare=False)  # those of training alone
    looked_at: set[int] = field(default_factory=set, compare=False)  # see `deferring.py`
    trained: bool = field(default=False, compare=False)
    unmet: set[int] = field(default_factory=set, compare=False)  # steps, once it is trained

    @property
    def range_names(self) -> list[str]:
        return [step.observes for step in self.steps if step.observes]

    @property
    def learnable_names(self) -> list[str]:
        ranges = [s.ranges[0] for s in self.steps if s.ranges and s.format is Format.INT8]
        return [*ranges, *filter(None, (step.weights_name for step in self.steps))]

    def steps_of(self, kind: type[Op] | tuple[type[Op], ...]) -> list[Step]:
        return [step for step in self.steps if step.layer and isinstance(OPS[step.layer.op], kind)]
