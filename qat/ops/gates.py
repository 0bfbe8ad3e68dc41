"""int8 hard swish and GELU as the input times a gate, in ops that XNNPACK and Ethos-U take."""

from qat.numerics.scales import INT8_MAX, INT8_MIN, INT8_STEPS, QuantParams
from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Operator, Tensor
from qat.tflite.ops.activations import PROBABILITY

_LEAST_SCALE, _GREATEST_SCALE = 2**-11, 0.5  # within which no op's multiplier is out of reach
# The normal distribution is within 0.0002 of the logistic function of x * (a + b * x**2).
_LINEAR, _CUBIC = 1.6003, 0.0694
_WIDEST_LOGIT = 6.3  # beyond which the logistic function rounds to its ends
_SATURATING_INPUT = 2.9  # which gives that


def gated(builder: Builder, x: Tensor, operator: Operator, output: QuantParams) -> Tensor | None:
    """None for other operators, and where a step of the gate would be more than one of `output`."""
    if output.bits != 8 or (gate := _GATES.get(operator.code)) is None:
        return None
    scale, lowest, highest = x.q.row
    loudest = max(highest * scale, min(-lowest * scale, 3))
    if not _LEAST_SCALE <= scale <= _GREATEST_SCALE or loudest > 1.5 * INT8_STEPS * output.scale:
        return None
    return builder.emit(ops.Mul(), [x, gate(builder, x)], x.shape, output)


def _up_to(greatest: float) -> QuantParams:
    return QuantParams((greatest / INT8_STEPS,), INT8_MIN)


def _number(builder: Builder, real: float, levels: int = INT8_MAX) -> Tensor:
    return builder.scalar("number", real, QuantParams((real / levels,)))


def _hard_sigmoid(builder: Builder, x: Tensor) -> Tensor:
    raised = builder.emit(ops.Add(), [x, _number(builder, 3)], x.shape, _up_to(6), helper=True)
    inputs = [raised, _number(builder, 1 / 6, 1)]
    return builder.emit(ops.Mul(), inputs, x.shape, _up_to(1), helper=True)


def _normal_distribution(builder: Builder, x: Tensor) -> Tensor:
    def emit(operator: ops.Add | ops.Mul, q: QuantParams, *inputs: Tensor) -> Tensor:
        return builder.emit(operator, inputs, x.shape, q, helper=True)

    scale, lowest, highest = x.q.row
    widest = min(max(-lowest, highest) * scale, _SATURATING_INPUT)
    steepest = _LINEAR + _CUBIC * widest**2
    slope = emit(ops.Mul(), _up_to(widest**2), x, x)
    slope = emit(ops.Mul(), _up_to(_CUBIC * widest**2), slope, _number(builder, _CUBIC, 1))
    slope = emit(ops.Add(), _up_to(steepest), slope, _number(builder, _LINEAR))
    logits = QuantParams((min(steepest * widest, _WIDEST_LOGIT) / INT8_MAX,))
    inputs = [emit(ops.Mul(), logits, x, slope)]
    return builder.emit(ops.Logistic(), inputs, x.shape, PROBABILITY, helper=True)


_GATES = {ops.HardSwish.code: _hard_sigmoid, ops.Gelu.code: _normal_distribution}
