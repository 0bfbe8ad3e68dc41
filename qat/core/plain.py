"""Plain values: indices and truth values, and what is computed from those alone.

They are never rounded. PyTorch computes them in training and `eval()`, and the file repeats that as
it does for a mask. One becomes data, with a range, only on its way to an op that takes data.
"""

import math

import torch
from torch import Tensor

from qat.core.masks import spread
from qat.core.op import Call, FakeQuantizer, Lowering, Op
from qat.numerics.scales import QuantParams
from qat.tflite.builder import Builder
from qat.tflite.layout import Value

PLAIN_SITE = -2  # stands for whatever made a plain value, since those calls are not matched
_LONGEST_TABLE = 4096


class Plain(Op):
    """It marks a node in a plan, and never runs."""

    is_listed = absorbs_clamp = False
    takes_integers = True
    most_axes = 8


class ToData(Op):
    """Passes insert it, and it has no spelling."""

    is_listed = absorbs_clamp = False

    def data_operands(self, settings: None) -> int:
        return 0

    def compute(self, call: Call[None]) -> Tensor:
        (x,) = call.operands
        return x if x.is_floating_point() else x.float()

    def fake_quantize_inputs(self, call: Call[None], quantizer: FakeQuantizer) -> Call:
        return call

    def fake_quantize_output(self, call: Call[None], quantizer: FakeQuantizer) -> Tensor:
        return quantizer.fake_quantize_operand(self.compute(call))

    def lower(self, builder: Builder, job: Lowering[None]) -> Value:
        (x,), q = job.plain, job.output
        assert q is not None
        scale, lowest, highest = q.row
        first, last = math.floor(scale * lowest) - 1, math.ceil(scale * highest) + 1
        if last - first > _LONGEST_TABLE or not job.masks.needs_table(x):
            return job.masks.value(_in_whole_steps(x, q), q)
        table = q.quantize(_in_whole_steps(torch.arange(first, last + 1, device="cpu"), q))
        rows = job.masks.least(x.int().clamp(first, last) - first, "int32")
        return spread(builder, builder.entries(table, q, rows), x.shape)


PLAIN, TO_DATA = Plain("plain"), ToData("to_data")


def _in_whole_steps(x: Tensor, q: QuantParams) -> Tensor:
    """So that no runtime's QUANTIZE has anything to round."""
    scale, lowest, highest = q.row
    return (x.float() * (1 / scale)).clamp(lowest, highest).round() * scale
