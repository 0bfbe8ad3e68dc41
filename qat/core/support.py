"""Whether a target can run an op at given types. Refusals and `docs/ops.md` both come from here."""

from typing import Any

from qat.config import Config
from qat.core.op import FusedOpSpec, Op, UnsupportedOp
from qat.quantizers.observer import OBSERVERS
from qat.targets import TARGETS


def make_spec(op: Op, settings: Any, config: Config, quantized: bool) -> FusedOpSpec:
    """The op at the types of `config`. Raises `UnsupportedOp` with what cannot be had."""
    spec = FusedOpSpec(
        op, settings, TARGETS[config.target], quantized, allows_float=config.allow_float
    )
    if quantized:
        spec = spec._replace(bits=int(config.activations.removeprefix("int")))
        if spec.bits not in op.activation_bits:
            raise UnsupportedOp(f"{op.name} has no {spec.dtype} kernel on target {config.target!r}")
    if quantized and op.has_weight_matrix:
        spec = spec._replace(
            weight_bits=int(config.weights.removeprefix("int")),
            weight_quantizer=OBSERVERS[config.range_estimator].weight_quantizer,
        )
    spec = op.specialize(spec, config)
    for kernel in op.kernels(spec):
        if missing := spec.target.missing(kernel):
            raise UnsupportedOp(f"{op.name} has {missing.describe(kernel.dtype, spec.target)}")
    return spec
