"""Transposed convolutions.

The runtime's own has no groups, dilation or int4 weights, and is slower than its convolutions. So
it serves only the plain strided case. Any other is a convolution with the kernel flipped. With a
stride, the outputs at each *phase*, or offset within a stride, use taps of their own. Each phase is
then an output channel, and the phases are interleaved afterwards.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.core.op import Call, FakeQuantizer, FusedOpSpec, Lowering
from qat.core.registry import per_axis, register_op
from qat.ops.convolving import convolve
from qat.ops.folding import layer_constants
from qat.ops.int4_storage import Overhead, packed_if_it_pays
from qat.ops.low_bytes import rounding_errors, with_low_bytes
from qat.ops.spatial import Slide, from_nhwc, to_nhwc, two_axes
from qat.ops.weighted import Weighted
from qat.tflite.builder import Builder
from qat.tflite.layout import Value, channels_last_order
from qat.tflite.ops.common import Padding
from qat.tflite.ops.weighted import Conv2d, TransposeConv
from qat.tflite.target import GROUPS, Kernel

_MOST_PHASE_OPS = 6  # on a microcontroller, whose TRANSPOSE takes only four axes
_CHANNEL_BYTES = 24  # of its bias, and of the scales and zero points


class TransposedConvSettings(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    output_padding: tuple[int, ...]
    groups: int
    dilation: tuple[int, ...]


class TransposedConvolution(Weighted):
    operator = TransposeConv

    def __init__(self, rank: int) -> None:
        super().__init__(f"conv_transpose{rank}d")
        self.rank = rank

    def kernels(self, spec: FusedOpSpec) -> Sequence[Kernel]:
        kernels = super().kernels(spec)
        if spec.settings is None or _has_own_kernel(spec):
            return kernels
        return [kernel._replace(code=Conv2d.code) for kernel in kernels]

    def features(self, settings: TransposedConvSettings | None) -> tuple[str, ...]:
        return (GROUPS,) if settings and settings.groups > 1 else ()

    def channel_axis(self, rank: int) -> int:
        return rank - self.rank - 1

    def compute(self, call: Call[TransposedConvSettings]) -> Tensor:
        return getattr(torch, self.name)(call.operands[0], *call.parameters, *call.settings)

    def fake_quantize_inputs(self, call: Call, quantizer: FakeQuantizer) -> Call:
        groups = call.settings.groups
        by_output = call._replace(parameters=_with_channels_swapped(call.parameters, groups))
        rounded = super().fake_quantize_inputs(by_output, quantizer)
        return rounded._replace(parameters=_with_channels_swapped(rounded.parameters, groups))

    def rounding_errors(self, weight: Tensor, settings: TransposedConvSettings) -> Tensor:
        (by_output,) = _with_channels_swapped([weight], settings.groups)
        assert by_output is not None
        (errors,) = _with_channels_swapped([rounding_errors(by_output)], settings.groups)
        assert errors is not None
        return errors

    def int4_overhead(self, job: Lowering[TransposedConvSettings]) -> Overhead:
        """Phases need ops to interleave them, zeros to fill their kernels, and more channels."""
        (by_output,) = _with_channels_swapped(job.parameters[:1], job.settings.groups)
        assert by_output is not None
        kernels = _phase_kernels(by_output.to("meta"), job.settings)
        if not _has_own_kernel(job.spec._replace(weight_bits=8)):
            return super().int4_overhead(job._replace(parameters=[kernels]))
        zeros, channels = kernels.numel() - by_output.numel(), len(kernels) - len(by_output)
        return Overhead(_MOST_PHASE_OPS, zeros // 2 + _CHANNEL_BYTES * channels)

    @with_low_bytes
    @packed_if_it_pays
    def lower(self, builder: Builder, job: Lowering[TransposedConvSettings]) -> Value:
        job = job._replace(parameters=_with_channels_swapped(job.parameters, job.settings.groups))
        return (_with_own_kernel if _has_own_kernel(job.spec) else _by_phases)(builder, job)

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
        stride, padding, output_padding, dilation = (
            per_axis(each, self.rank) for each in (stride, padding, output_padding, dilation)
        )
        settings = TransposedConvSettings(stride, padding, output_padding, groups, dilation)
        return Call(self, (input,), settings, (weight, bias))


def _has_own_kernel(spec: FusedOpSpec) -> bool:
    stride, _, _, groups, dilation = spec.settings
    is_plain = groups == max(dilation) == 1 and spec.weight_bits == 8
    return is_plain and len(stride) < 3 and max(stride) > 1


def _with_channels_swapped(
    parameters: Sequence[Tensor | None], groups: int
) -> tuple[Tensor | None, ...]:
    """PyTorch's weights begin with the input channels, and a convolution's with the outputs."""
    weight, *rest = parameters
    assert weight is not None
    swapped = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return swapped.clone(memory_format=torch.contiguous_format), *rest


def _with_own_kernel(builder: Builder, job: Lowering[TransposedConvSettings]) -> Value:
    (source,), rank = job.operands, len(job.settings.stride)
    stride, padding, more = map(two_axes, job.settings[:3], (1, 0, 0))
    x = to_nhwc(builder, source, rank)
    weights, bias, output = layer_constants(
        builder, job, lambda w: (w if rank == 2 else w[:, :, None]).permute(0, 2, 3, 1), 0
    )
    kernel = weights.shape[1:3]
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
    return from_nhwc(result, source, rank)


def _by_phases(builder: Builder, job: Lowering[TransposedConvSettings]) -> Value:
    (source,), weight = job.operands, job.parameters[0]
    assert weight is not None
    strides, paddings, more, groups, dilations = job.settings
    slides, spans = [], []
    for axis, size in enumerate(source.shape[-len(strides) :]):
        stride, padding, dilation = strides[axis], paddings[axis], dilations[axis]
        extent = (weight.shape[2 + axis] - 1) * dilation + 1
        length = (size - 1) * stride + extent - 2 * padding + more[axis]
        skipped, start = divmod(padding, stride)
        taps, windows = math.ceil(extent / stride), math.ceil((start + length) / stride)
        slides.append(
            Slide(size, taps, 1, taps - 1 - skipped, windows, dilation if stride == 1 else 1)
        )
        spans.append(range(start, start + length))
    phases = convolve(
        builder, job, slides, groups, lambda w: _phase_kernels(w, job.settings), math.prod(strides)
    )
    return _interleaved(builder, phases, strides, spans)


def _phase_kernels(weight: Tensor, settings: TransposedConvSettings) -> Tensor:
    """The kernel of each output channel at each phase, with the phase changing fastest."""
    for axis, (stride, dilation) in enumerate(zip(settings.stride, settings.dilation, strict=True)):
        taps = weight.movedim(2 + axis, -1)
        if stride > 1:
            extent = (taps.shape[-1] - 1) * dilation + 1
            spread = taps.new_zeros(*taps.shape[:-1], extent + -extent % stride)
            spread[..., :extent:dilation] = taps
            taps = spread.unflatten(-1, (-1, stride)).movedim(-1, 1).flatten(0, 1)
        weight = taps.flip(-1).movedim(-1, 2 + axis)
    return weight


def _interleaved(
    builder: Builder, phases: Value, strides: Sequence[int], spans: Sequence[range]
) -> Value:
    """Each phase moved from among the channels to its place, and the result cropped."""
    rank, count = len(strides), math.prod(strides)
    if count == 1:
        return phases
    batch, sizes = phases.shape[: -rank - 1], phases.shape[-rank:]
    images, channels = math.prod(batch), phases.shape[-rank - 1] // count
    split = phases.reshaped((images, channels, *strides, *sizes))
    pairs = [axis for a in range(rank) for axis in (2 + rank + a, 2 + a)]
    grown = [size * stride for size, stride in zip(sizes, strides, strict=True)]
    whole = builder.reshape(builder.arrange(split, (0, *pairs, 1)), (images, *grown, channels))
    result = builder.slice(whole, [range(images), *spans, range(channels)])
    value = Value.stored(result, channels_last_order(rank + 2))
    return value.reshaped((*batch, *value.shape[1:]))


register_op(torch.conv_transpose1d)(TransposedConvolution(1).parse)
register_op(torch.conv_transpose2d)(TransposedConvolution(2).parse)
register_op(torch.conv_transpose3d)(TransposedConvolution(3).parse)
