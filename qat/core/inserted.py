"""The ops that passes put into a plan. No PyTorch function is spelled as one."""

from torch import Tensor

from qat.core.op import Call, FakeQuantizer, Lowering, Movement, Op
from qat.tflite.builder import Builder
from qat.tflite.layout import Value


class Deferred(Movement):
    """A gain or offset that a later layer folds in. The file passes the integers on as they are.

    Its settings are the call that the user made, whose result `forward` still gets.
    """

    is_listed = False

    def compute(self, call: Call[Call]) -> Tensor:
        return call.settings.op.compute_safely(call.settings)

    def lower(self, builder: Builder, job: Lowering) -> Value:
        return job.operands[0]


class Requantize(Op):
    """A change of type between two layers."""

    is_listed = False

    def compute(self, call: Call[None]) -> Tensor:
        return call.operands[0]

    def fake_quantize_inputs(self, call: Call[None], quantizer: FakeQuantizer) -> Call:
        return call  # an operand in float is no constant

    def fake_quantize_output(self, call: Call[None], quantizer: FakeQuantizer) -> Tensor:
        return quantizer.fake_quantize_operand(call.operands[0])

    def lower(self, builder: Builder, job: Lowering[None]) -> Value:
        return builder.convert(job.operands[0], job.output)


DEFERRED, REQUANTIZE = Deferred("folded"), Requantize("requantize")
