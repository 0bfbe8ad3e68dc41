"""A softmax that has taken in the positive number which its scores were multiplied by."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from qat.core.op import Call, FusedOpSpec, Lowering
from qat.kernels.fake_quant import UNBOUNDED
from qat.numerics.scales import ACTIVATION_SCALE_FLOOR
from qat.ops.activations import SOFTMAX, Softmax
from qat.ops.arithmetic import MUL, Scalar
from qat.tflite.builder import Builder
from qat.tflite.graph import Graph
from qat.tflite.layout import Value
from qat.tflite.simplify.constraints import Constraints
from qat.tflite.simplify.editing import Links
from qat.tflite.simplify.gains import fold_gain


class ScaledDim(NamedTuple):
    dim: int
    gain: float


class ScaledSoftmax(Softmax):
    """Its operand is the scores before the gain, whose integers the file passes on."""

    is_listed = False

    def __init__(self) -> None:
        super().__init__("scaled softmax")
        self.name = SOFTMAX.name  # in reports, as the user wrote it

    def merged(self, first: FusedOpSpec, second: FusedOpSpec, terms: int) -> FusedOpSpec | None:
        is_gain = first.op is MUL and first.settings is not None and 0 < first.settings.value < 1e4
        if not (is_gain and first.activation_range == UNBOUNDED and second.op is SOFTMAX):
            return None
        settings = ScaledDim(second.settings.dim, float(first.settings.value))
        return second._replace(op=self, settings=settings)

    def as_planned(self, call: Call, settings: ScaledDim) -> Call:
        return Call(self, (call.operands[0] / settings.gain,), settings)

    def as_trained(self, call: Call, settings: ScaledDim) -> Call:
        return call  # whose operand has the gain already

    def compute(self, call: Call) -> Tensor:
        return (call.operands[0] * call.settings.gain).softmax(call.settings.dim)

    def lower(self, builder: Builder, job: Lowering) -> Value:
        """The product keeps every integer, and is then folded into what reads it."""
        q, nodes = job.operands[0].tensor.q, builder.graph.nodes
        scaled = replace(q, scales=(max(q.scale * job.settings.gain, ACTIVATION_SCALE_FLOOR),))
        product = job._replace(
            spec=job.spec._replace(activation_range=UNBOUNDED),
            settings=Scalar(job.settings.gain, 1),
            output=scaled,
        )
        start, scores = len(nodes), MUL.lower(builder, product)
        result = super().lower(builder, job._replace(operands=[scores]))
        own = Graph(nodes[start:], outputs={"result": result.tensor})
        links, constraints = Links(own), Constraints(builder.target.other_runtimes)
        fold_gain(links.writers[scores.tensor], links, constraints, may_round=True)
        nodes[start:] = [node for node in own.nodes if node.outputs]
        return result


SCALED_SOFTMAX = ScaledSoftmax()
