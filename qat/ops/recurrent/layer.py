"""The op for one layer in one direction, and the op that picks a final state from its results."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from qat.numerics.scales import Quantization
from qat.ops.base import Call, Layer, Movement, Op, primitive
from qat.ops.constants import require_finite
from qat.ops.recurrent.cell import Cell, Weights
from qat.ops.recurrent.fused_form import lower_fused
from qat.ops.recurrent.portable_form import lower_portable
from qat.ops.recurrent.simulation import simulate
from qat.tflite.builder import Builder
from qat.tflite.layout import Value


class Recurrent(Op):
    """Operands are a [time, batch, features] input and the initial states; settings are a `Cell`.

    The results are the outputs and the final states. `extra` may mark the steps that count.
    """

    absorbs_clamp = False
    has_weights = True

    def compute(self, call: Call) -> tuple[Tensor, ...]:
        return simulate(call)[0]


class FinalState(Movement):
    """The operand is the layer's output. The setting numbers the state, and `extra` holds it."""

    def compute(self, call: Call) -> Tensor:
        return call.extra.view_as(call.extra)


LSTM, GRU, FINAL_STATE = Recurrent("lstm"), Recurrent("gru"), FinalState("final_state")


def _parse_layer(
    x: Tensor, states: Sequence[Tensor], weights: Weights, cell: Cell, active: Tensor | None
) -> Call:
    return Call(LSTM if cell.is_lstm else GRU, (x, *states), cell, weights, extra=active)


def _parse_final(y: Tensor, state: Tensor, number: int) -> Call:
    return Call(FINAL_STATE, (y,), (number,), extra=state)


recurrent_layer, final_state = primitive(_parse_layer), primitive(_parse_final)


def initial_state(builder: Builder, state: Value | Tensor, q: Quantization | None) -> Value:
    if isinstance(state, Value):
        return builder.convert(state, q)
    require_finite(builder, state)
    data = q.quantize(state.detach()) if q else state.detach().float()
    return Value.stored(builder.constant(f"{builder.scope}/initial", data, q))


def checked_weights(builder: Builder, parameters: Sequence[Tensor | None]) -> Weights:
    for parameter in parameters:
        require_finite(builder, parameter)
    return Weights(*(p if p is None else p.detach().cpu().double() for p in parameters))  # type: ignore[arg-type]


def lower_recurrent(
    builder: Builder,
    layer: Layer,
    x: Value,
    states: Sequence[Value | Tensor],
    parameters: Sequence[Tensor | None],
    scales: Mapping[str, Quantization],
) -> list[Value]:
    """The outputs and the final states. `scales` has those of `scale_kinds`, or none for float."""
    weights = checked_weights(builder, parameters)
    names = "hidden", "cell"
    first = [initial_state(builder, s, scales.get(n)) for s, n in zip(states, names, strict=False)]
    lower = lower_fused if layer.form == "fused" else lower_portable
    x = x if layer.quantized else builder.convert(x, None)
    return lower(builder, layer, x, first, weights, scales)
