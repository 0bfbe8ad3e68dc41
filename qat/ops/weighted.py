"""Linear and convolutions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.config import Config
from qat.core.op import (
    Call,
    FakeQuantizer,
    FusedOpSpec,
    Lowering,
    Op,
    UnsupportedOp,
)
from qat.core.registry import per_axis, register_op
from qat.ops.aligning import emit_convolution
from qat.ops.folding import layer_constants, training_scales
from qat.ops.spatial import Slide, from_nhwc, padded, to_nhwc, two_axes
from qat.tflite.builder import Builder
from qat.tflite.graph import Operator
from qat.tflite.layout import Value
from qat.tflite.ops.common import Padding
from qat.tflite.ops.weighted import Conv2d, DepthwiseConv2d, FullyConnected, TransposeConv
from qat.tflite.target import GROUPS, INT4_WEIGHTS, Kernel


class ConvSettings(NamedTuple):
    stride: tuple[int, ...]
    padding: Any  # an amount for each axis, or "same"
    dilation: tuple[int, ...]
    groups: int


class TransposedConvSettings(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    output_padding: tuple[int, ...]


class CenteredSettings(NamedTuple):
    layer: Any  # its own settings
    center: Tensor | None  # for each input channel


CENTERED: dict[Op, Op] = {}  # each layer's twin in `centered.py`


class Weighted(Op):
    """Parameters are the weight and the bias."""

    has_weights = has_weight_matrix = True
    operator: type[Operator]
    weight_axis = 0  # of the output channels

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
                self.weight_axis,
            )
        scales = weight_quantizer.training_scales
        weight = weight_quantizer.fake_quantize(weight, scales, self.weight_axis)
        return Call(self, call.operands, call.settings, (weight, bias))

    def channel_axis(self, rank: int) -> int:
        """The axis of an output of `rank` axes that holds the channels."""
        raise NotImplementedError


class Linear(Weighted):
    operator = FullyConnected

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

    def lower(self, builder: Builder, job: Lowering[None]) -> Value:
        (x,), spec, target = job.operands, job.spec, builder.target
        bounds, is_int4 = spec.activation_range, spec.weight_bits == 4
        if _is_convolution(spec):
            weights, bias, output = layer_constants(builder, job, lambda w: w[:, None, None], 0)
            shape = 1, 1, math.prod(x.shape[:-1]), bias.size
            inputs = [builder.arrange(x.reshaped((*shape[:3], x.shape[-1]))), weights, bias]
            result = emit_convolution(builder, spec, Conv2d(), inputs, shape, output)
            return Value.stored(result).reshaped((*x.shape[:-1], bias.size))
        padding = -x.shape[-1] % target.int4_row_alignment if is_int4 and spec.bits == 8 else 0
        weights, bias, output = layer_constants(builder, job, lambda w: F.pad(w, (0, padding)), 0)
        rows = builder.pad(builder.arrange(x), [(0, 0)] * (len(x.shape) - 1) + [(0, padding)])
        operator = FullyConnected(keep_num_dims=len(x.shape) != 2)
        inputs, stored = [rows, weights, bias], (*x.shape[:-1], bias.size)
        return Value.stored(builder.emit_clamped(operator, inputs, stored, output, bounds))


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
        weight, bias = call.parameters
        assert weight is not None
        convolve = torch.conv1d if self.rank == 1 else torch.conv2d
        return convolve(call.operands[0], weight, bias, *call.settings)

    def lower(self, builder: Builder, job: Lowering[ConvSettings]) -> Value:
        stride, padding, dilation, groups = job.settings
        stride, dilation = two_axes(stride, 1), two_axes(dilation, 1)
        x = to_nhwc(builder, job.operands[0], self.rank)
        depthwise = 1 < groups == x.shape[3]

        def to_layout(weight: Tensor) -> Tensor:
            oihw = weight.reshape(*weight.shape[:2], *two_axes(weight.shape[2:], 1))
            return oihw.permute(1, 2, 3, 0) if depthwise else oihw.permute(0, 2, 3, 1)

        weights, bias, output = layer_constants(builder, job, to_layout, 3 if depthwise else 0)
        slides = []
        for axis in range(2):
            size, extent = x.shape[1 + axis], (weights.shape[1 + axis] - 1) * dilation[axis] + 1
            total = extent - 1 if padding == "same" else 2 * two_axes(padding, 0)[axis]
            count = (size + total - extent) // stride[axis] + 1
            slides.append(Slide(size, extent, stride[axis], total // 2, count))
        x, mode = padded(builder, x, slides)

        options = {
            "padding": int(mode),
            "stride_h": stride[0],
            "stride_w": stride[1],
            "dilation_h_factor": dilation[0],
            "dilation_w_factor": dilation[1],
        }
        operator = (
            DepthwiseConv2d(depth_multiplier=bias.size // groups, **options)
            if depthwise
            else Conv2d(**options)
        )
        shape = (x.shape[0], slides[0].windows, slides[1].windows, bias.size)
        result = emit_convolution(builder, job.spec, operator, [x, weights, bias], shape, output)
        return from_nhwc(result, job.operands[0], self.rank)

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


class TransposedConvolution(Weighted):
    operator = TransposeConv
    weight_axis = 1

    def __init__(self, rank: int) -> None:
        super().__init__(f"conv_transpose{rank}d")
        self.rank = rank

    def channel_axis(self, rank: int) -> int:
        return rank - self.rank - 1

    def compute(self, call: Call[TransposedConvSettings]) -> Tensor:
        return getattr(torch, self.name)(call.operands[0], *call.parameters, *call.settings)

    def lower(self, builder: Builder, job: Lowering[TransposedConvSettings]) -> Value:
        (source,), (weight, *rest) = job.operands, job.parameters
        assert weight is not None
        stride, padding, more = map(two_axes, job.settings, (1, 0, 0))
        x, kernel = to_nhwc(builder, source, self.rank), two_axes(weight.shape[2:], 1)
        weight = weight.transpose(0, 1).reshape(weight.shape[1], weight.shape[0], *kernel)
        own = job._replace(parameters=[weight, *rest])
        weights, bias, output = layer_constants(builder, own, lambda w: w.permute(0, 2, 3, 1), 0)

        full = [(x.shape[1 + a] - 1) * stride[a] + kernel[a] for a in range(2)]
        spans = [range(padding[a], full[a] - padding[a] + more[a]) for a in range(2)]
        is_same = all(
            len(spans[a]) == x.shape[1 + a] * stride[a]
            and kernel[a] >= stride[a]
            and padding[a] == (kernel[a] - stride[a]) // 2
            for a in range(2)
        )
        spans = [range(len(span)) for span in spans] if is_same else spans
        sizes = [
            span.stop if is_same else max(span.stop, n) for span, n in zip(spans, full, strict=True)
        ]
        shape = (x.shape[0], *sizes, bias.size)
        mode = Padding.SAME if is_same else Padding.VALID
        operator = TransposeConv(padding=int(mode), stride_h=stride[0], stride_w=stride[1])
        inputs = [builder.indices("shape", shape), weights, x, bias]
        result = builder.emit_clamped(operator, inputs, shape, output, job.spec.activation_range)
        result = builder.slice(result, [range(shape[0]), *spans, range(bias.size)])
        return from_nhwc(result, source, self.rank)

    def parse(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Call:
        if groups != 1 or max(per_axis(dilation, self.rank)) != 1:
            raise UnsupportedOp("with groups or dilation")
        settings = TransposedConvSettings(
            *[per_axis(each, self.rank) for each in (stride, padding, output_padding)]
        )
        return Call(self, (input,), settings, (weight, bias))


LINEAR, CONV1D, CONV2D = Linear("linear"), Convolution(1), Convolution(2)
register_op(torch.conv_transpose1d)(TransposedConvolution(1).parse)
register_op(torch.conv_transpose2d)(TransposedConvolution(2).parse)
register_op(torch.conv1d)(CONV1D.parse)
register_op(torch.conv2d)(CONV2D.parse)


@register_op(F.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Call:
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise UnsupportedOp("with a weight that is no matrix, or a bias that is no vector")
    return Call(LINEAR, (input,), None, (weight, bias))
