"""int4 weights are stored as int8 where the ops that packing them needs would take more bytes.

They keep the 15 levels that were trained.
"""

import functools
from typing import Any, NamedTuple

from qat.core.op import Lowering
from qat.ops.low_bytes import Lower
from qat.tflite.builder import Builder
from qat.tflite.costs import packing_pays
from qat.tflite.layout import Value


class Overhead(NamedTuple):
    """What a layer needs with packed weights, and not with int8 ones."""

    ops: int = 0
    bytes: int = 0


def packed_if_it_pays(lower: Lower) -> Lower:
    """For the `lower` of a layer that has an `int4_overhead`, and uses `layer_constants`."""

    @functools.wraps(lower)
    def checked(op: Any, builder: Builder, job: Lowering) -> Value:
        if job.spec.weight_bits == 4 and any(overhead := op.int4_overhead(job)):
            assert job.parameters[0] is not None
            if not packing_pays(job.parameters[0].numel(), *overhead):
                job = job._replace(spec=job.spec._replace(weight_bits=8))
        return lower(op, builder, job)

    return checked
