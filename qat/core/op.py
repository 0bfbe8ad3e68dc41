"""`Op`, and the records that it is handed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from qat.config import Config
from qat.core.constants import fake_quantize_constant, lower_constant
from qat.core.masks import Intent
from qat.kernels.fake_quant import UNBOUNDED
from qat.numerics.scales import INT8_MIN, WHOLE_INT16, QScheme, QuantParams
from qat.quantizers.weights import WeightQuantizer
from qat.registries import register_once
from qat.tflite.builder import Bounds, Builder
from qat.tflite.layout import Shape, Value
from qat.tflite.ops.activations import INT16_UNIT
from qat.tflite.ops.movement import MOST_AXES
from qat.tflite.target import Kernel, Target

Settings = TypeVar("Settings")
Row = Tensor | tuple[float, float, float]  # of qparams, in training or in a lowering
InnerValues = Mapping[str, list[Tensor]]  # what the range of each inner tensor must cover
WHOLE = "all of "  # before a name among those, for the values of a tensor that may saturate

OPS: dict[str, Op] = {}
INDEX_TYPES = torch.int32, torch.int64  # both are int32 in a file
# Pixels and samples. `forward` may take them as they are, and their values are their own levels.
RAW_TYPES = {
    torch.uint8: QuantParams((1.0,), INT8_MIN),
    torch.int8: QuantParams((1.0,)),
    torch.int16: WHOLE_INT16,
}
# An added or filled-in value at or below this is meant as minus infinity.
BLOCKING = -1e4
GAIN_LEVELS = 2**14  # in a gain of one; see `Op.equalized`


def is_real(x: Tensor) -> bool:
    """Whether it holds data, and not indices or truth values."""
    return x.is_floating_point() or x.dtype in RAW_TYPES


class Affine(NamedTuple):
    """`gain * x + offset`. A tensor has one value, or one for each channel."""

    gain: Tensor | float = 1.0
    offset: Tensor | float = 0.0


class Product(NamedTuple):
    """A matrix of weights, with all that one call multiplies it by."""

    weight: Tensor  # with a row for each output channel
    inputs: Iterable[Tensor]  # in pieces of [groups, count, a row's length]
    bias: Tensor | None
    channel_axis: int | None = None  # of the op's result, if that is just the product and the bias
    factors: Tensor | None = None  # on the weights, before they are rounded


class ChannelGains(NamedTuple):
    """Parameters with a row for each channel of a result. A factor on the rows is one on that."""

    weight: Tensor
    bias: Tensor | None
    axis: int


class UnsupportedOp(Exception):
    """A known function, used in a way that has no integer form."""


class ScaleRule(Enum):
    """Where the qparams of an op's output come from."""

    OBSERVED = "observed"
    FIXED = "fixed"  # by the runtime's kernel
    SAME = "same as the input"
    STATE = "same as the op's first state"


class Call(NamedTuple, Generic[Settings]):
    """One call's arguments, in a form that does not depend on how the function was spelled."""

    op: Op
    operands: tuple[Tensor, ...]
    settings: Settings  # a named tuple of the op's own, or None
    parameters: tuple[Tensor | None, ...] = ()
    inplace: bool = False


class FusedOpSpec(NamedTuple):
    """An op with its types, and with the batch norm and clamp that are fused into it."""

    op: Op
    settings: Any  # the static ones
    target: Target
    quantized: bool = True
    bits: int = 8
    weight_bits: int = 8
    weight_quantizer: type[WeightQuantizer] = WeightQuantizer
    per_channel: bool = True
    norm_eps: float | None = None
    is_rescaled: bool = False  # whether gains and offsets after it fold into its weights
    result_order: tuple[int, ...] = ()  # of a permutation that comes before some of those
    activation_range: Bounds = UNBOUNDED
    keeps_scale: bool = False  # whether other tensors must have the qparams of its output
    shares_weights: bool = False  # with a call at other ranges
    allows_float: bool = False  # as a way to compute its integers
    form: str = ""  # for an op that has several lowerings
    has_fixed_batch: bool = True  # in the file. If not, it can hold no WHILE.
    # Whether its int8 result may be int16 in a call, and which operands may; see `widening.py`.
    may_widen: bool = False
    widened_operands: tuple[int, ...] = ()

    @property
    def dtype(self) -> str:
        return f"int{self.bits}" if self.quantized else "float32"

    @property
    def constant_bits(self) -> int | None:
        return self.bits if self.quantized else None


class Lowering(NamedTuple, Generic[Settings]):
    """What `Op.lower` works from."""

    spec: FusedOpSpec
    settings: Settings
    operands: list[Value]
    parameters: Sequence[Tensor | None]  # the op's own, and then those of the ops fused into it
    output: QuantParams | None  # None if the op runs in float
    inner: Mapping[str, QuantParams]
    weight_quantizer: WeightQuantizer
    input_center: Tensor | None = None  # taken from the input first; shaped to fit the weights
    plain: Sequence[Tensor] = ()  # the operands after the op's `data_operands`
    masks: Any = None  # the `MaskInputs` that lowers those, and what PyTorch makes of them


class FakeQuantizer(Protocol):
    """What an op sees of its node in training. Qparams are rows that stay on the device."""

    spec: FusedOpSpec

    @property
    def is_fixed(self) -> bool:
        """Whether the output's qparams are fixed, and not observed."""

    @property
    def feeds_only_loss(self) -> bool:
        """Whether nothing reads the output but the user's loss."""

    def input_qparams(self, position: int) -> Tensor | None:
        """None for a constant."""

    def output_qparams(self) -> Tensor: ...

    def parameters(self, call: Call) -> list[Tensor | None]:
        """The op's own, and then those of the ops fused into it."""

    def weight_quantizer(self) -> WeightQuantizer: ...

    def fake_quantize(self, x: Tensor, bounds: Bounds = UNBOUNDED, observe: bool = True) -> Tensor:
        """`x` clamped, observed and fake-quantized as the node's output."""

    def fake_quantize_operand(self, x: Tensor, bounds: Bounds = UNBOUNDED) -> Tensor:
        """The same, for a tensor that the model may still overwrite."""

    def fake_quantize_result(self, x: Tensor) -> Tensor:
        """The same, for a new tensor that nothing else holds. It may be overwritten."""

    def cover(self, x: Tensor) -> None:
        """Observe all of `x`, with no clipping, in place of the output."""

    def inner_qparams(self, call: Call) -> dict[str, Tensor]: ...

    def inner_row(self, name: str, like: Tensor) -> Tensor | None:
        """On a GPU, the (min, max) of an inner tensor, for a kernel to widen."""

    def observe_inner(self, values: InnerValues) -> None: ...


class Op:
    """One operation, whichever way it was spelled, with all that the library knows about it.

    A new op needs `compute` and `lower`. Everything else has a default that suits an op with one
    observed output, no weights and no state.
    """

    # What it can take
    activation_bits: tuple[int, ...] = (8, 16)  # none, if it runs only in float
    prefers_float = False  # to a rounding of its own before or after it, where float is allowed
    most_axes = MOST_AXES
    spatial_rank = 0  # how many axes it slides a window along
    takes_integers = False
    takes_widened = False  # whether it computes in int16 if an int8 operand comes as that
    has_indices = False  # whether the operands after the first are places in it
    has_weights = False
    has_weight_matrix = False  # to which `Config.weights` applies
    is_listed = True  # in the table of covered ops
    # Fields of the settings that change from call to call, and so do not identify a call site.
    dynamic_settings: tuple[str, ...] = ()

    # Its scale rule
    rule = ScaleRule.OBSERVED
    fixed: QuantParams | None = None
    rounds = True  # whether the result can fall between the levels of the input
    only_copies = False  # whether every element of the result is one of an operand
    returns_indices = False
    is_probability = False
    has_small_values = False  # whether it may answer `needs_int16` for the sake of later ops

    # How it behaves
    absorbs_clamp = True
    saves_operands = False  # for the backward pass, where an in-place spelling overwrites them
    owns_result = False  # whether that is always new, and its backward pass never reads it
    is_elementwise = False
    is_sum = False
    is_alias = False  # whether the result stands for the operand, so that it is no call site
    is_mask = False  # whether it applies the `mask` field of its settings
    blocks_scores = False  # whether it is a mask that only a softmax can take
    takes_masked_scores = False
    gives_infinity = False  # minus infinity, for which a file has the least level
    takes_maximum = False  # of several elements, so that the least level does as well
    only_masks = False  # whether it is covered only where it has a `mask_operand`
    mask_terms: tuple[int, ...] = ()  # the operands that are a mask or bias before a softmax
    takes_lengths = False  # whether it drops the padding of sequences
    updates_statistics = False
    is_channel_affine = False  # whether it is an `affine` along the second axis of its operand
    has_own_batch_axis = False  # whether `batch_axes` may have an answer
    # Whether the operands after the first are states, and the results after the first are their
    # final values. Time is then the first axis.
    is_stateful = False

    def __init__(self, name: str) -> None:
        self.name = name
        register_once(OPS, name, self)

    def __repr__(self) -> str:
        return self.name

    def __deepcopy__(self, _: Any) -> Self:
        return self

    # Tracing

    def compute(self, call: Call) -> Any:
        """The result in float, never in place. Of several, the first is the node's output."""
        raise NotImplementedError

    def compute_safely(self, call: Call) -> Any:
        """`compute`, leaving the operand of an in-place spelling free to be overwritten."""
        if call.inplace and self.saves_operands and torch.is_grad_enabled():
            first = call.operands[0].clone()
            operands = [first if x is call.operands[0] else x for x in call.operands]
            call = Call(self, tuple(operands), call.settings, call.parameters)
        return self.compute(call)

    def static_settings(self, settings: Any) -> Any:
        if not self.dynamic_settings:
            return settings
        return settings._replace(**{field: None for field in self.dynamic_settings})  # noqa: C420

    def data_operands(self, settings: Any) -> int | None:
        """How many operands come before those that it takes as plain values, if it takes any."""
        return None

    def check_call(self, call: Call, is_constant: Sequence[bool]) -> None:
        """Raise `UnsupportedOp`, with a whole sentence, for a traced call that no file can make."""

    def mask_operand(
        self, call: Call, from_integers: Sequence[bool | None]
    ) -> tuple[int, Intent] | None:
        """The position of an operand that may be meant as an attention mask, if there is one.

        `from_integers` says of each operand whether it is made from integer inputs alone, and is
        None for a constant.
        """
        return None

    def is_huge(self, settings: Any) -> bool:
        """Whether the settings hold a number that only a mask would be made with."""
        return False

    def with_mask(self, call: Call, position: int) -> Call:
        """The call as that of a masking op."""
        raise NotImplementedError

    def before_softmax(self, settings: Any, axis: int) -> Any:
        """For a masking op: its settings as the last before a softmax along `axis`."""
        return settings

    def before_maximum(self, settings: Any) -> Any:
        """For a masking op: its settings where only a maximum reads it, or None if it cannot."""
        return None

    def chained(self, call: Call, planned: Any, earlier: Any) -> tuple[Call, Any]:
        """For a masking op: its call after `earlier`, and what it leaves to the next in turn."""
        return call, None

    def at_full_length(self, call: Call) -> Call:
        """The call as a file makes it, where sequences have no lengths."""
        return call

    def with_frozen_statistics(self, call: Call) -> Call:
        return call

    def label(self, settings: Any) -> str | None:
        """The layer's name inside its module, if it is not just named after its weight."""
        return None

    def range_suffix(self, settings: Any) -> str | None:
        """For an op whose range is named after its one operand: the text for its settings."""
        return None

    def is_loop_body(self, settings: Any) -> bool:
        """Whether models call it in a Python loop, whose length may be the input's first axis."""
        return False

    def batch_axes(self, shape: Shape) -> tuple[int, Sequence[int]] | None:
        """The batch size, and each operand's batch axis, if a result of `shape` tells them."""
        return None

    def source_axis(self, settings: Any, axis: int) -> int:
        """The axis of the operands that a leading axis of the result comes from."""
        return axis

    # Planning

    def specialize(self, spec: FusedOpSpec, config: Config) -> FusedOpSpec:
        """The op's own choices, from a config with the module's rule applied."""
        return spec

    def kernels(self, spec: FusedOpSpec) -> Sequence[Kernel]:
        """The kernels that its lowering cannot do without, among those that a target may lack.

        The table of covered ops asks with settings of None, which stand for the plainest call.
        """
        return ()

    def fuse_into(
        self, producer: FusedOpSpec, settings: Any, produced: Shape, taken: Shape
    ) -> FusedOpSpec | None:
        """`producer` with this op fused into it. Its result may be reshaped before it is taken."""
        return None

    def merged(self, first: FusedOpSpec, second: FusedOpSpec, terms: int) -> FusedOpSpec | None:
        """This op in place of two, if it can be. The second reads the first and a count.

        The first has `terms` elements in its operand for each in its result.
        """
        return None

    def merged_call(self, first: Call, second: Call) -> Call:
        raise NotImplementedError

    def affine_role(self, settings: Any, position: int) -> str | None:
        """Whether it is a "gain" or an "offset" on this operand, if the other is constant."""
        return None

    def affine(self, call: Call, position: int) -> Affine:
        """For an op that has an `affine_role`."""
        raise NotImplementedError

    def rescalable_axis(self, spec: FusedOpSpec, rank: int) -> int | None:
        """The axis of its result along which it can fold in later gains and offsets."""
        return None

    def axis_after(self, settings: Any, axis: int) -> int | None:
        """Where a movement puts an axis of its operand, if it keeps that whole and in order."""
        return None

    def absorbing_affine(self, spec: FusedOpSpec, rank: int) -> tuple[FusedOpSpec, int] | None:
        """The spec that folds an `Affine` before it into its weights, and the channels' axis."""
        return None

    def with_affine(self, call: Call, affine: Affine) -> Call:
        """For the op of such a spec: the call on the values from before the `Affine`."""
        raise NotImplementedError

    def fixed_at(self, bits: int) -> QuantParams | None:
        return self.fixed and (INT16_UNIT if bits == 16 else self.fixed)

    def output_bits(self, spec: FusedOpSpec) -> int:
        return spec.bits

    def operand_bits(self, spec: FusedOpSpec, position: int) -> int | None:
        """The type that an operand is requantized to first. None takes it as it is."""
        return None if self.only_copies else spec.bits

    def needs_int16(
        self, settings: Any, shape: Shape, operands: Sequence[Row | None], own: Row
    ) -> bool | Tensor:
        """Whether int8 would lose this call's result. `shape` is that of the first operand."""
        return False

    def adds_values(self, settings: Any) -> bool:
        """Whether a result that shares its input's qparams can still lie outside its range."""
        return False

    def inner_tensors(self, spec: FusedOpSpec) -> Mapping[str, QScheme | QuantParams]:
        """The tensors inside it that need qparams, observed or fixed. Its states come first."""
        return {}

    def selected_state(self, settings: Any) -> int | None:
        """Which final state of its operand's producer the op returns, if that is what it does."""
        return None

    def as_planned(self, call: Call, settings: Any) -> Call:
        """For an op that stands in for another: that one's call as its own."""
        return call

    def as_trained(self, call: Call, settings: Any) -> Call:
        """The same in training, where the call is never lowered."""
        return self.as_planned(call, settings)

    # Tuning

    def equalized(
        self, spec: FusedOpSpec, input_gains: tuple[int, ...], output_gains: tuple[int, ...]
    ) -> FusedOpSpec | None:
        """The spec that evens out its int8 channels by these, in `GAIN_LEVELS`, if there is one."""
        return None

    def channel_gains(
        self, spec: FusedOpSpec, parameters: Sequence[Tensor | None], rank: int
    ) -> ChannelGains | None:
        """From its own parameters and those fused into it, for a result of `rank` axes."""
        return None

    def products(self, call: Call, result: Any) -> Sequence[Product]:
        """Those whose weights can be rounded to suit their inputs."""
        return ()

    # Training

    def compute_with_inner(self, call: Call) -> tuple[Any, InnerValues]:
        return self.compute_safely(call), {}

    def rounding_noise(self, call: Call, result: Tensor) -> Tensor | None:
        """What int8 weights would add to `result`, as a share of it, if it can take finer ones."""
        return None

    def covered_values(self, call: Call) -> Tensor | None:
        """What the output's range must cover whole, if that is more than this call's result."""
        return None

    def fake_quantize_inputs(self, call: Call, quantizer: FakeQuantizer) -> Call:
        """The call with its weights and constants fake-quantized. Activations already are."""
        operands = [
            fake_quantize_constant(x, quantizer.spec.bits)
            if quantizer.input_qparams(position) is None
            else x
            for position, x in enumerate(call.operands)
        ]
        return Call(self, tuple(operands), call.settings, call.parameters, call.inplace)

    def fake_quantize_output(self, call: Call, quantizer: FakeQuantizer) -> Any:
        """The fake-quantized result, where this is the last op of its node."""
        result = self.compute_safely(call)
        if isinstance(result, tuple):
            return quantizer.fake_quantize(result[0]), *result[1:]
        if self.owns_result:
            return quantizer.fake_quantize_result(result)
        return quantizer.fake_quantize(result)

    # Lowering

    def lower(self, builder: Builder, job: Lowering) -> Value | list[Value]:
        """Append the runtime's operators. A stateful op returns its final states too."""
        raise NotImplementedError

    def lower_constant(
        self, builder: Builder, job: Lowering, position: int, constant: Tensor
    ) -> Value:
        """An operand that does not depend on the input. `job` has no operands yet."""
        return lower_constant(builder, constant, job.spec.constant_bits)

    def lower_partly_widened(self, builder: Builder, job: Lowering) -> Value | None:
        """An int8 result of operands of which some came as int16, if it need not be all int16."""
        return None

    def program(self, job: Lowering, operands: Sequence[QuantParams | None]) -> Program | None:
        """Its own way to run the lowered ops in `eval()`, if one graph would not serve."""
        return None

    def is_fitted_to_size(self, settings: Any) -> bool:
        """Whether its lowering may build the input's size into windows or constants."""
        return False

    def streaming_obstacle(self, settings: Any) -> str | None:
        """Why a stateful op cannot run frame by frame."""
        return None

    def export_note(
        self,
        name: str,
        spec: FusedOpSpec,
        inner: Mapping[str, QuantParams],
        shape: Shape,
        config: Config,
    ) -> str | None:
        """What the export report should say of the layer."""
        return None


class Movement(Op):
    """It picks or reorders the values of one operand, of any type, so float computes it exactly."""

    rule = ScaleRule.SAME
    rounds = absorbs_clamp = False
    takes_integers = takes_widened = only_copies = True


class Program(Protocol):
    """A node's integer ops, ready to run on operands of given shapes and qparams."""

    output: QuantParams  # which lowering may have widened

    def integers(
        self, operands: Sequence[Tensor], are_finite: Sequence[bool] = ()
    ) -> list[Tensor] | None:
        """Its inputs, or None if an operand is not all finite. Some may be known to be."""

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The dequantized results."""
