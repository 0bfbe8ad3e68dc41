"""A plan: what each call site is, and the nodes that the sites add up to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from torch import nn

from qat.config import Config, Range, Rule
from qat.core.op import FusedOpSpec, Movement, Op
from qat.graph.naming import part_name, split_part_name
from qat.graph.trace import Address, Place, Problem, Trace, TraceNode
from qat.intercept.borders import Border
from qat.numerics.scales import QScheme, QuantParams
from qat.quantizers.ties import Tie
from qat.tflite.layout import Shape

# Module path, op, settings, and for each operand the site that made it or a word for a constant.
SiteKey = tuple[str, str, Any, tuple[int | str, ...]]
# What `tune` has chosen, by the name of a range with the kind of choice as its part.
Tuned = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class PlanNode:
    """An input, or an op with all that is fused into it. It ends in one tensor."""

    index: int
    name: str
    # What it stands for. A change of type, or a tensor inside an op, has no traced call.
    traced: tuple[TraceNode, ...] = field(default=(), compare=False, repr=False)
    # Of its output in the traced call. Plans that differ only in shapes are equal.
    shape: Shape = field(default=(), compare=False)
    range_names: tuple[str, ...] = ()  # of each traced call's result
    problem: Problem | None = field(default=None, compare=False)

    spec: FusedOpSpec | None = None
    inputs: tuple[int | None, ...] = ()  # nodes, with None for a constant
    fused_parameters: tuple[Address | None, ...] = ()
    program_key: str = ""  # by which `eval()` finds the spec, if it must run integer ops
    is_integer: bool = False  # such as token numbers

    # The output's qparams: fixed, or over the union of some ranges, or neither if it is float.
    fixed: QuantParams | None = None
    qscheme: QScheme = QScheme.INT8
    ranges: tuple[str, ...] = ()
    given_range: Range | None = None  # by the user, in place of an observed one
    headroom: float = 1.0  # a factor on the observed range
    shares_with: tuple[int, ...] = ()  # nodes that must have the same qparams
    tie: Tie | None = None  # for a state that may be fed back, and for its next value
    observes: str | None = None  # the range that the output feeds
    rounds: bool = False  # whether training must fake-quantize the output
    is_widened: bool = False  # for a wide dynamic range; see `passes/powers.py`
    feeds_only_loss: bool = False  # a probability that no other node reads

    # A mean and a standard deviation that the first layer folds in; see `passes/normalization.py`.
    is_deferred: bool = False  # whether its values are still to be normalized in the file
    affine_from: int | None = None  # the input, or the gain or offset, that this one continues

    # Two calls that are lowered as one, at the second; see `passes/merge.py`.
    is_merged: bool = False
    merges: int | None = None  # the first one's position in the trace

    # The op's inner tensors, by name. The first state of a stateful op is the node itself.
    inner: tuple[tuple[str, int], ...] = ()
    state: str = ""  # "given" or "final" for a state on its way in or out

    @property
    def op(self) -> Op | None:
        return None if self.spec is None else self.spec.op

    @property
    def is_quantized(self) -> bool:
        return self.spec is not None and self.spec.quantized

    @property
    def is_plain(self) -> bool:
        return bool(self.traced and self.traced[0].is_plain)

    @property
    def is_raw(self) -> bool:
        """Whether it is an input of pixels or samples."""
        return bool(self.traced and self.traced[0].raw_qparams)

    @property
    def is_stateful(self) -> bool:
        return self.spec is not None and self.spec.op.is_stateful

    @property
    def selected_state(self) -> int | None:
        return None if self.spec is None else self.spec.op.selected_state(self.spec.settings)

    @property
    def moves_input(self) -> bool:
        """Whether its output is elements of its one input, with the same qparams."""
        return isinstance(self.op, Movement) and self.selected_state is None

    @property
    def kind(self) -> QScheme | QuantParams:
        return self.fixed or self.qscheme

    @property
    def has_kind(self) -> bool:
        return self.fixed is not None or self.observes is not None

    @property
    def bits(self) -> int:
        return self.kind.bits

    @property
    def may_clip(self) -> bool:
        """Whether an observer may give up outliers. int16 tensors and states keep theirs."""
        return self.qscheme is QScheme.INT8 and bool(self.ranges)

    @property
    def has_least_range(self) -> bool:
        """Whether it has qparams once its layer has, as it must for the oldest checkpoints."""
        return self.qscheme is QScheme.INT16_WIDE_CELL

    @property
    def weights_name(self) -> str | None:
        """The name under which the scale of its weights is learned, if it is."""
        is_learned = self.spec is not None and self.spec.weight_quantizer.is_learned
        return f"{self.name} weights" if is_learned else None

    @property
    def noise_name(self) -> str | None:
        """That of the range that holds the noise of its weights, if that is ever too great."""
        spec = self.spec
        if not (spec and spec.op.has_weight_matrix and (spec.bits, spec.weight_bits) == (16, 8)):
            return None
        is_measured = spec.quantized and self.affine_from is None and not self.weights_name
        return part_name(self.range_names[0], "noise of the weights") if is_measured else None


@dataclass(frozen=True)
class CallSite:
    """One of the calls that a node stands for."""

    index: int
    key: SiteKey
    node: PlanNode
    first: bool
    last: bool
    mask_position: int | None = None  # see `Op.mask_operand`


@dataclass(frozen=True)
class ModuleSites:
    """What a call of one module covers: its arguments' sites by name, and the sites inside it."""

    arguments: Mapping[str, int]
    sites: tuple[int, ...]
    calls: int


@dataclass(frozen=True)
class Plan:
    nodes: tuple[PlanNode, ...] = ()
    outputs: Mapping[str, int] = field(default_factory=dict)  # nodes, by the name of the result
    ends: tuple[int, ...] = ()  # the outputs or, if there are only losses, what feeds those
    left_out: tuple[str, ...] = ()  # results that are losses or constants
    mask_ranges: tuple[str, ...] = ()  # what masks would have as data, as in older checkpoints
    # For each result that looks like the next value of a state, that state's argument. The two
    # may differ in their first axis, and in qparams if their nodes are only tied.
    feedback: Mapping[str, str] = field(default_factory=dict)
    states: tuple[str, ...] = ()  # those results of `feedback` that are beyond doubt
    kept: tuple[str, ...] = ()  # the arguments that are states which the model keeps
    border: Border | None = None  # if some part of the model is outside the file

    sites: tuple[CallSite, ...] = ()
    modules: Mapping[str, ModuleSites] = field(default_factory=dict)
    # Sites with one key, in order of their calls. None stands for a call that reaches no output.
    by_key: Mapping[SiteKey, tuple[CallSite | None, ...]] = field(default_factory=dict)
    by_place: Mapping[tuple[str, str], tuple[CallSite, ...]] = field(default_factory=dict)
    fallbacks: frozenset[Place] = frozenset()  # the functions that run as others
    retains_activations: bool = False
    writes_parts: bool = False  # see `Trace`
    has_plain_values: bool = False
    may_loop: bool = False  # in Python, and so perhaps over the first axis

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def with_nodes(self, nodes: Iterable[PlanNode]) -> Self:
        return replace(self, nodes=tuple(nodes))

    def with_any_batch(self) -> Self:
        """The finished plan, for a file whose batch can be resized."""
        nodes = tuple(
            replace(node, spec=node.spec and node.spec._replace(has_fixed_batch=False))
            for node in self.nodes
        )

        def moved(sites: Iterable[Any]) -> tuple[Any, ...]:
            return tuple(site and replace(site, node=nodes[site.node.index]) for site in sites)

        by_key = {key: moved(sites) for key, sites in self.by_key.items()}
        by_place = {place: moved(sites) for place, sites in self.by_place.items()}
        return replace(self, nodes=nodes, sites=moved(self.sites), by_key=by_key, by_place=by_place)

    @property
    def traced(self) -> list[TraceNode]:
        """The traced calls that reach an output, in their order."""
        calls = (traced for node in self.nodes for traced in node.traced)
        return sorted(calls, key=lambda traced: traced.position)

    def readers(self) -> list[list[int]]:
        """For each node, the nodes that read it, once for each time that they do."""
        readers: list[list[int]] = [[] for _ in self.nodes]
        for node in self.nodes:
            for source in node.inputs:
                if source is not None:
                    readers[source].append(node.index)
        return readers

    @property
    def observed_ranges(self) -> list[str]:
        return [node.observes for node in self.nodes if node.observes]

    @property
    def required_ranges(self) -> list[str]:
        """Those that qparams come from. The others are kept for the sake of another lowering.

        A state that is fed back can do with its result's range, so training need not pass it.
        """
        needed = [
            node for node in self.nodes if node.spec or not (node.traced and node.shares_with)
        ]
        return [n.observes for n in needed if n.observes and n.ranges and not n.has_least_range]

    @property
    def learned_names(self) -> list[str]:
        ranges = [node.ranges[0] for node in self.nodes if node.may_clip]
        return [*ranges, *filter(None, (node.weights_name for node in self.nodes))]

    def fused_ranges(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that belong to tensors inside a rescaled layer, or to widened ones."""
        layers = [n for n in self.nodes if n.is_widened or (n.spec and n.spec.is_rescaled)]
        own = {name for node in layers for name in node.range_names}
        return [name for name in names if name in own or split_part_name(name)[0] in own]

    def foreign_ranges(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that belong to no tensor here, under any fusion or lowering."""
        own = {name for node in self.nodes for name in node.range_names}
        own.update(self.mask_ranges)
        owners = own | {node.name for node in self.nodes if node.is_stateful}
        return [n for n in names if n not in own and split_part_name(n)[0] not in owners]


class Context(NamedTuple):
    """What passes may read besides the plan."""

    trace: Trace
    modules: Mapping[str, nn.Module]
    config: Config
    rules: Mapping[str, Rule]  # by module path
    tuned: Tuned
