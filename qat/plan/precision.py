"""The types that a layer is asked to have, and whether its target can give them."""

from qat.config import Config, Rule
from qat.ops.base import OPS, Layer, Uncovered
from qat.ops.embedding import EMBEDDING
from qat.ops.recurrent.cell import choose_form
from qat.ops.recurrent.layer import Recurrent
from qat.ops.weighted import Convolution, TransposedConvolution, Weighted


def with_precision(layer: Layer, config: Config, rule: Rule) -> Layer:
    """Raises `Uncovered` with what cannot be had."""
    op, is_micro = OPS[layer.op], layer.target == "micro"
    if layer.quantized:
        asked = rule.activations or config.activations, rule.weights or config.weights
        bits, weight_bits = (int(name.removeprefix("int")) for name in asked)
        has_matrix = isinstance(op, (Weighted, Recurrent)) or op is EMBEDDING
        layer = layer._replace(bits=bits, weight_bits=weight_bits if has_matrix else 8)
        if has_matrix and op is not EMBEDDING:
            layer = layer._replace(clips_weights=config.range_estimator in ("mse", "learned"))
    if layer.bits == 16 and layer.target not in op.int16_targets:
        raise Uncovered(f"{op.name} has no int16 kernel on target {layer.target!r}")
    if layer.weight_bits == 4:
        # Recurrent layers with int4 weights compute in int16, whatever their input is.
        is_wide = layer.bits == 16 or isinstance(op, Recurrent)
        is_grouped = isinstance(op, Convolution) and layer.settings[3] > 1
        if op is EMBEDDING or isinstance(op, TransposedConvolution):
            raise Uncovered(f"{op.name} has no kernel for int4 weights")
        if isinstance(op, Convolution) and layer.target == "xnnpack" and not is_wide:
            raise Uncovered(
                f"on target 'xnnpack', {op.name} with int4 weights rounds in a way that depends "
                "on the processor"
            )
        if is_wide and (is_micro or is_grouped):
            kind = f"{op.name} with groups" if is_grouped else op.name
            raise Uncovered(
                f"{kind} has no int16 kernel for int4 weights on target {layer.target!r}"
            )
    if isinstance(op, Recurrent):
        layer = layer._replace(form=choose_form(layer, config.recurrent_lowering)[0])
    return layer
