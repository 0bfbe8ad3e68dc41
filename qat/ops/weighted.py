"""Linear and convolutions."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.config import Config
from qat.core.op import (
    Call,
    ChannelGains,
    FakeQuantizer,
    FusedOpSpec,
    Lowering,
    Op,
    Product,
    UnsupportedOp,
)
from qat.core.registry import per_axis, register_op
from qat.numerics.scales import INT8_MIN
from qat.ops.aligning import aligns, aligns_in_training, emit_convolution
from qat.ops.convolving import convolve
from qat.ops.float32 import may_use_float32
from qat.ops.folding import layer_constants, training_scales
from qat.ops.int4_storage import Overhead, packed_if_it_pays
from qat.ops.low_bytes import noise_share, rounding_errors, with_low_bytes
from qat.ops.spatial import Slide
from qat.tflite.builder import Builder
from qat.tflite.costs import ops_on_a_microcontroller
from qat.tflite.graph import Operator
from qat.tflite.layout import Value
from qat.tflite.ops.weighted import Conv2d, FullyConnected
from qat.tflite.target import GROUPS, INT4_WEIGHTS, Kernel


class ConvSettings(NamedTuple):
    stride: tuple[int, ...]
    padding: Any  # an amount for each axis, or "same"
    dilation: tuple[int, ...]
    groups: int


class CenteredSettings(NamedTuple):
    layer: Any  # its own settings
    center: Tensor | None  # for each input channel


class EqualizedSettings(NamedTuple):
    layer: Any
    input_gains: tuple[int, ...]  # for each channel, or none at all
    output_gains: tuple[int, ...]


CENTERED: dict[Op, Op] = {}  # each layer's twin in `centered.py`
EQUALIZED: dict[Op, Op] = {}  # and in `equalized.py`
_ROWS_AT_ONCE = 2**22  # in elements


def for_weight(values: Tensor, weight: Tensor) -> Tensor:
    """One value for each input channel, as each group of the weights meets them."""
    outputs, width, *kernel = weight.shape
    groups = values.view(-1, 1, width)
    rows = groups.expand(-1, outputs // len(groups), -1)
    return rows.reshape(outputs, width, *[1] * len(kernel))


class Weighted(Op):
    """Parameters are the weight and the bias."""

    has_weights = has_weight_matrix = owns_result = True
    operator: type[Operator]

    def specialize(self, spec: FusedOpSpec, config: Config) -> FusedOpSpec:
        return spec._replace(per_channel=config.per_channel_conv)

    def kernels(self, spec: FusedOpSpec) -> Sequence[Kernel]:
        features = (INT4_WEIGHTS,) if spec.weight_bits == 4 else ()
        return [Kernel(self.operator.code, spec.dtype, features + self.features(spec.settings))]

    def features(self, settings: Any) -> tuple[str, ...]:
        return ()

    def absorbing_affine(self, spec: FusedOpSpec, rank: int) -> tuple[FusedOpSpec, int] | None:
        if self not in CENTERED:
            return None
        settings = CenteredSettings(spec.settings, None)
        return spec._replace(op=CENTERED[self], settings=settings), self.channel_axis(rank)

    def rescalable_axis(self, spec: FusedOpSpec, rank: int) -> int | None:
        # Training rounds the weights before it knows the gain, which must change only their scales.
        is_tied = aligns(spec) and spec.weight_bits < 8
        return self.channel_axis(rank) if spec.per_channel and not is_tied else None

    def equalized(
        self, spec: FusedOpSpec, input_gains: tuple[int, ...], output_gains: tuple[int, ...]
    ) -> FusedOpSpec | None:
        if self not in EQUALIZED or not spec.per_channel:
            return None
        settings = EqualizedSettings(spec.settings, input_gains, output_gains)
        return spec._replace(op=EQUALIZED[self], settings=settings)

    def channel_gains(
        self, spec: FusedOpSpec, parameters: Sequence[Tensor | None], rank: int
    ) -> ChannelGains | None:
        if self not in EQUALIZED or spec.is_rescaled or not spec.per_channel:
            return None
        weight, bias = parameters[-2:]  # those of the batch norm, if there is one
        return None if weight is None else ChannelGains(weight, bias, self.channel_axis(rank))

    def fake_quantize_inputs(self, call: Call, quantizer: FakeQuantizer) -> Call:
        (weight, bias), weight_quantizer = call.parameters, quantizer.weight_quantizer()
        assert weight is not None
        if weight_quantizer.training_scales is None:
            input_qparams = quantizer.input_qparams(0)
            assert input_qparams is not None
            weight_quantizer.training_scales = training_scales(
                quantizer.spec,
                weight_quantizer,
                quantizer.parameters(call),
                input_qparams[0].to(weight.device),
                quantizer.output_qparams()[0].to(weight.device),
            )
        scales = weight_quantizer.training_scales
        weight = weight_quantizer.fake_quantize(weight, scales, 0)
        return Call(self, call.operands, call.settings, (weight, bias))

    def rounding_noise(self, call: Call, result: Tensor) -> Tensor | None:
        weight = call.parameters[0]
        assert weight is not None
        errors = self.rounding_errors(weight, call.settings)
        return noise_share(call, errors, result, self.channel_axis(result.dim()))

    def rounding_errors(self, weight: Tensor, settings: Any) -> Tensor:
        return rounding_errors(weight)

    def int4_overhead(self, job: Lowering) -> Overhead:
        """As a convolution. If it has no ops of its own, `export` weighs those of a fault."""
        weight, spec, groups = job.parameters[0], job.spec, getattr(job.settings, "groups", 1)
        assert weight is not None
        assert job.output is not None
        is_raised = aligns_in_training(spec, weight[0].numel()) and job.output.zero_point > INT8_MIN
        return Overhead(1 + ops_on_a_microcontroller(weight.numel(), 8, groups) if is_raised else 0)

    def channel_axis(self, rank: int) -> int:
        """The axis of an output of `rank` axes that holds the channels."""
        raise NotImplementedError


class Linear(Weighted):
    operator = FullyConnected
    takes_widened = True

    def specialize(self, spec: FusedOpSpec, config: Config) -> FusedOpSpec:
        return spec._replace(per_channel=config.per_channel_dense)

    def kernels(self, spec: FusedOpSpec) -> Sequence[Kernel]:
        code = Conv2d.code if _is_convolution(spec) else FullyConnected.code
        return [kernel._replace(code=code) for kernel in super().kernels(spec)]

    def channel_axis(self, rank: int) -> int:
        return rank - 1

    def compute(self, call: Call[None]) -> Tensor:
        weight, bias = call.parameters
        assert weight is not None
        return F.linear(call.operands[0], weight, bias)

    def products(self, call: Call[None], result: Tensor) -> Sequence[Product]:
        (x,), (weight, bias) = call.operands, call.parameters
        assert weight is not None
        return [Product(weight, [x.reshape(1, -1, x.shape[-1])], bias, x.dim() - 1)]

    def int4_overhead(self, job: Lowering[None]) -> Overhead:
        if _is_convolution(job.spec):
            return super().int4_overhead(job)
        assert job.parameters[0] is not None
        rows, width = job.parameters[0].shape
        padding = _row_padding(job.spec, width)
        return Overhead(int(padding > 0), rows * padding)

    @with_low_bytes
    @packed_if_it_pays
    def lower(self, builder: Builder, job: Lowering[None]) -> Value:
        (x,), spec, bounds = job.operands, job.spec, job.spec.activation_range
        is_16x8 = (spec.dtype, spec.weight_bits) == ("int16", 8)
        if _is_convolution(spec) or (is_16x8 and may_use_float32(builder)):
            weights, bias, output = layer_constants(builder, job, lambda w: w[:, None, None], 0)
            shape = 1, 1, math.prod(x.shape[:-1]), bias.size
            inputs = [builder.arrange(x.reshaped((*shape[:3], x.shape[-1]))), weights, bias]
            result = emit_convolution(builder, spec, Conv2d(), inputs, shape, output)
            return Value.stored(result).reshaped((*x.shape[:-1], bias.size))
        padding = _row_padding(spec, x.shape[-1])
        weights, bias, output = layer_constants(builder, job, lambda w: F.pad(w, (0, padding)), 0)
        rows = builder.pad(builder.arrange(x), [(0, 0)] * (len(x.shape) - 1) + [(0, padding)])
        operator = FullyConnected(keep_num_dims=len(x.shape) != 2)
        inputs, stored = [rows, weights, bias], (*x.shape[:-1], bias.size)
        return Value.stored(builder.emit_clamped(operator, inputs, stored, output, bounds))


def _row_padding(spec: FusedOpSpec, width: int) -> int:
    return -width % spec.target.int4_row_alignment if (spec.bits, spec.weight_bits) == (8, 4) else 0


def _is_convolution(spec: FusedOpSpec) -> bool:
    """Whether a dense layer is written as a 1x1 convolution, for want of its own kernel."""
    if spec.weight_bits == 4 and spec.per_channel and not spec.target.has_per_channel_int4_dense:
        return True
    return not spec.target.has(FullyConnected.code, spec.dtype)


class Convolution(Weighted):
    operator = Conv2d

    def __init__(self, rank: int) -> None:
        super().__init__(f"conv{rank}d")
        self.rank = self.spatial_rank = rank

    def features(self, settings: ConvSettings | None) -> tuple[str, ...]:
        return (GROUPS,) if settings and settings.groups > 1 else ()

    def channel_axis(self, rank: int) -> int:
        return rank - self.rank - 1

    def compute(self, call: Call[ConvSettings]) -> Tensor:
        return getattr(torch, self.name)(call.operands[0], *call.parameters, *call.settings)

    def products(self, call: Call[ConvSettings], result: Tensor) -> Sequence[Product]:
        weight, bias = call.parameters
        assert weight is not None
        return [Product(weight, self._windows(call, weight), bias, self.channel_axis(result.dim()))]

    def _windows(self, call: Call[ConvSettings], weight: Tensor) -> Iterator[Tensor]:
        (x,), (stride, padding, dilation, groups), rank = call.operands, call.settings, self.rank
        extents = [
            (taps - 1) * step + 1 for taps, step in zip(weight.shape[2:], dilation, strict=True)
        ]
        totals = [e - 1 for e in extents] if padding == "same" else [2 * each for each in padding]
        amounts = [n for total in totals[::-1] for n in (total // 2, total - total // 2)]
        windows = F.pad(x.reshape(-1, *x.shape[-rank - 1 :]), amounts)
        for axis in range(rank):
            windows = windows.unfold(2 + axis, extents[axis], stride[axis])[..., :: dilation[axis]]
        pieces = windows.movedim(1, 1 + rank).split(max(1, _ROWS_AT_ONCE // windows[0].numel()))
        for piece in pieces:
            yield piece.reshape(-1, groups, weight[0].numel()).transpose(0, 1)

    @with_low_bytes
    @packed_if_it_pays
    def lower(self, builder: Builder, job: Lowering[ConvSettings]) -> Value:
        stride, padding, dilation, groups = job.settings
        (x,), weight = job.operands, job.parameters[0]
        assert weight is not None
        slides = []
        for axis, size in enumerate(x.shape[-self.rank :]):
            extent = (weight.shape[2 + axis] - 1) * dilation[axis] + 1
            total = extent - 1 if padding == "same" else 2 * padding[axis]
            count = (size + total - extent) // stride[axis] + 1
            slides.append(Slide(size, extent, stride[axis], total // 2, count, dilation[axis]))
        return convolve(builder, job, slides, groups)

    def parse(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Call:
        if padding != "same":
            padding = per_axis(0 if padding == "valid" else padding, self.rank)
        settings = ConvSettings(
            per_axis(stride, self.rank), padding, per_axis(dilation, self.rank), groups
        )
        return Call(self, (input,), settings, (weight, bias))


LINEAR, CONV1D, CONV2D = Linear("linear"), Convolution(1), Convolution(2)
register_op(torch.conv1d)(CONV1D.parse)
register_op(torch.conv2d)(CONV2D.parse)
register_op(torch.conv3d)(Convolution(3).parse)


@register_op(F.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Call:
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise UnsupportedOp("with a weight that is no matrix, or a bias that is no vector")
    return Call(LINEAR, (input,), None, (weight, bias))
