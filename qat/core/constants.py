"""Operands that do not depend on the model's input: parameters, buffers and numbers."""

from torch import Tensor

from qat.errors import QatError
from qat.kernels.fake_quant import fake_quantize
from qat.numerics.scales import QuantParams, constant_qparams
from qat.tflite.builder import Builder
from qat.tflite.layout import Value


class NonFiniteConstant(QatError):
    """A weight or constant that has no integer form."""


def require_finite(builder: Builder, constant: Tensor | None) -> None:
    if constant is not None and not constant.isfinite().all():
        raise NonFiniteConstant(f"{builder.scope}: the weights or constants hold NaN or infinity")


def fake_quantize_constant(constant: Tensor, bits: int) -> Tensor:
    if not constant.is_floating_point() or constant.numel() <= 1:
        return constant  # a single value is one end of its own range
    return fake_quantize(constant, constant_qparams(constant, bits))[0]


def lower_constant(builder: Builder, constant: Tensor, bits: int | None) -> Value:
    """The constant over its own range, or in float if `bits` is None."""
    data = constant.detach().float().reshape(constant.shape or (1,))
    qparams = None
    if bits:
        require_finite(builder, data)
        qparams = QuantParams.from_row(constant_qparams(data, bits).tolist())
        data = qparams.quantize(data)
    tensor = builder.constant(f"{builder.scope}/constant", data, qparams)
    return Value.stored(tensor).reshaped(constant.shape)
