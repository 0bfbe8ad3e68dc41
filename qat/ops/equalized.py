"""An int8 Linear or convolution whose channels are evened out on the way in, or out, or both.

A few loud channels would leave the others a level or two of an int8 tensor. So the input is
multiplied by a gain for each channel while it is int16, and the weights are divided by it. Likewise
the layer puts out int8 at even ranges, and an int16 product gives each channel its size back.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.core.op import (
    GAIN_LEVELS,
    Call,
    FakeQuantizer,
    FusedOpSpec,
    InnerValues,
    Lowering,
    Op,
    Product,
)
from qat.kernels.fake_quant import UNBOUNDED, fake_quantize
from qat.numerics.scales import QScheme, QuantParams
from qat.ops.arithmetic import MUL
from qat.ops.broadcasting import lower_broadcast
from qat.ops.folding import training_scales
from qat.ops.weighted import (
    CONV1D,
    CONV2D,
    EQUALIZED,
    LINEAR,
    EqualizedSettings,
    Weighted,
    for_weight,
)
from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value

_GAIN = QuantParams((1 / GAIN_LEVELS,), bits=16)


class _Gains(NamedTuple):
    before: Tensor | None
    after: Tensor | None


class Equalized(Op):
    is_listed = absorbs_clamp = False
    has_weights = has_weight_matrix = True

    def __init__(self, layer: Weighted) -> None:
        super().__init__(f"equalized {layer.name}")
        self.layer, self.spatial_rank = layer, layer.spatial_rank

    def as_planned(self, call: Call, settings: EqualizedSettings) -> Call:
        return call._replace(op=self, settings=settings)

    def operand_bits(self, spec: FusedOpSpec, position: int) -> int | None:
        return None if spec.settings.input_gains else 8

    def output_bits(self, spec: FusedOpSpec) -> int:
        return 16 if spec.settings.output_gains else 8

    def inner_tensors(self, spec: FusedOpSpec) -> Mapping[str, QScheme]:
        _, before, after = spec.settings
        return {n: QScheme.INT8 for n, gains in (("input", before), ("sums", after)) if gains}

    def compute(self, call: Call[EqualizedSettings]) -> Tensor:
        return self.layer.compute(call._replace(op=self.layer, settings=call.settings.layer))

    def compute_with_inner(self, call: Call[EqualizedSettings]) -> tuple[Tensor, InnerValues]:
        (x,), y = call.operands, self.compute(call)
        before, after = _gains(call.settings, x)
        values = {} if before is None else {"input": [x * self._spread(before)]}
        return y, values if after is None else {**values, "sums": [y / self._spread(after)]}

    def products(self, call: Call[EqualizedSettings], result: Tensor) -> Sequence[Product]:
        own = call._replace(op=self.layer, settings=call.settings.layer)
        (product,) = self.layer.products(own, result)
        ones = torch.ones_like(product.weight, dtype=torch.float32)
        return [product._replace(factors=_scaled((ones, None), _gains(call.settings, ones))[0])]

    def _spread(self, gains: Tensor) -> Tensor:
        return gains.view(-1, *[1] * self.spatial_rank)

    def fake_quantize_inputs(self, call: Call, quantizer: FakeQuantizer) -> Call:
        return call  # the weights' scales depend on those of the inner input

    def fake_quantize_output(self, call: Call[EqualizedSettings], quantizer: FakeQuantizer) -> Any:
        (x,), inner, seen = call.operands, quantizer.inner_qparams(call), dict[str, list[Tensor]]()
        before, after = gains = _gains(call.settings, x)

        def rounded(name: str, value: Tensor) -> Tensor:
            result, min_max = fake_quantize(value, inner[name].to(value.device))
            seen[name] = [min_max]
            return result

        x = x if before is None else rounded("input", x * self._spread(before))
        (weight, bias), weights = _scaled(call.parameters, gains), quantizer.weight_quantizer()
        if weights.training_scales is None:
            source = inner["input"] if before is not None else quantizer.input_qparams(0)
            assert source is not None
            ends = source, inner["sums"] if after is not None else quantizer.output_qparams()
            scales = (row[0].to(weight.device) for row in ends)
            weights.training_scales = training_scales(
                quantizer.spec, weights, (weight, bias), *scales
            )
        weight = weights.fake_quantize(weight, weights.training_scales, 0)
        y = self.compute(call._replace(operands=(x,), parameters=(weight, bias)))
        y = y if after is None else rounded("sums", y) * self._spread(after).to(y.dtype)
        quantizer.observe_inner(seen)
        return quantizer.fake_quantize(y)

    def lower(self, builder: Builder, job: Lowering[EqualizedSettings]) -> Value | list[Value]:
        (x,), (settings, before, after), scope = job.operands, job.settings, builder.scope
        assert job.output is not None
        assert job.parameters[0] is not None
        parameters = [None if p is None else p.detach().double() for p in job.parameters]
        if before:
            builder.scope, even = f"{scope}/input", job.inner["input"]
            x = builder.convert(self._times(builder, x, before, _as_int16(even)), even)
        builder.scope = f"{scope}/sums" if after else scope
        own = job._replace(
            spec=job.spec._replace(op=self.layer, settings=settings),
            settings=settings,
            operands=[x],
            parameters=_scaled(parameters, _gains(job.settings, job.parameters[0])),
            output=job.inner["sums"] if after else job.output,
        )
        y, builder.scope = self.layer.lower(builder, own), scope
        assert isinstance(y, Value)
        return self._times(builder, y, after, job.output) if after else y

    def _times(self, builder: Builder, x: Value, gains: tuple[int, ...], q: QuantParams) -> Value:
        x = builder.convert(x, _as_int16(x.tensor.q))
        levels = self._spread(torch.tensor(gains, dtype=torch.int16, device="cpu"))
        factor = Value.stored(builder.constant(f"{builder.scope}/gains", levels, _GAIN))
        q = q.widened_to(MUL.least_scale(x.tensor.q, _GAIN))
        return lower_broadcast(builder, ops.Mul(), [x, factor], q, UNBOUNDED)


def _as_int16(q: QuantParams) -> QuantParams:
    """128 times each int8 level leaves room for the zero point."""
    return q if q.bits == 16 else QuantParams((q.scale / 128,), bits=16)


def _gains(settings: EqualizedSettings, like: Tensor) -> _Gains:
    return _Gains(*(like.new_tensor(each) / GAIN_LEVELS if each else None for each in settings[1:]))


def _scaled(parameters: Any, gains: _Gains) -> tuple[Tensor, Tensor | None]:
    weight, bias = parameters
    if gains.before is not None:
        weight = weight / for_weight(gains.before.to(weight), weight)
    if gains.after is not None:
        weight = weight / gains.after.to(weight).view(-1, *[1] * (weight.dim() - 1))
        bias = None if bias is None else bias / gains.after.to(bias)
    return weight, bias


EQUALIZED.update({layer: Equalized(layer) for layer in (LINEAR, CONV1D, CONV2D)})
