"""An LSTM as one UNIDIRECTIONAL_SEQUENCE_LSTM, with its states written before and read after."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.op import (
    Lowering,
)
from qat.numerics.fixed_point import round_away
from qat.numerics.scales import INT16_MAX, WEIGHT_SCALE_FLOOR, QuantParams
from qat.ops.indexing import select
from qat.ops.recurrent.cell import GATE_NAMES, RecurrentSettings, Weights, matrix_scales
from qat.tflite import graph
from qat.tflite.builder import Builder
from qat.tflite.layout import Value
from qat.tflite.ops import Maximum, Minimum, Quantize
from qat.tflite.ops.lstm import GATE_SCALE, PEEPHOLE_SLOTS, SequenceLstm, Slot

_BATCH_MAJOR, _TIME_MAJOR = (1, 0, 2), (0, 1, 2)


def lower_fused(
    builder: Builder,
    job: Lowering[RecurrentSettings],
    x: Value,
    states: Sequence[Value],
    weights: Weights,
) -> list[Value]:
    cell, (steps, batch, _), outputs = job.settings.cell, x.shape, states[0].shape[1]
    h, c = map(builder.arrange, states)
    if cell.peepholes and weights.projection is not None:
        # The kernel takes the peepholes to be as long as the output. Zeros make them so.
        spare = c.shape[1] - outputs
        projection = F.pad(weights.projection, (0, 0, 0, spare))
        weights = weights._replace(
            recurrent=F.pad(weights.recurrent, (0, spare)), projection=projection
        )
        h = builder.pad(h, [(0, 0), (0, spare)])

    is_time_major = not x.is_in(_BATCH_MAJOR) or (
        x.is_in(_TIME_MAJOR) and x.tensor.shape == x.shape
    )
    order = _TIME_MAJOR if is_time_major else _BATCH_MAJOR
    source = builder.arrange(x, order)
    source = builder.reverse(source, order.index(0)) if cell.reverse else source
    inputs = {Slot.X: source, **constants(builder, job, weights, source.q)}
    for slot, state in (Slot.HIDDEN, h), (Slot.CELL, c):
        # The op keeps its states between calls, and MAXIMUM can write them on every runtime.
        inputs[slot] = builder.tensor(f"{builder.scope}/{slot.name.lower()}", state.shape, state.q)
        inputs[slot].is_variable = True
        builder.add(Maximum(), [state, state], [inputs[slot]])

    y = builder.tensor(builder.scope, (*source.shape[:2], h.shape[1]), h.q)
    operator = SequenceLstm(
        cell_clip=cell.cell_clip, proj_clip=cell.proj_clip, time_major=is_time_major
    )
    node = builder.add(operator, [inputs[slot] for slot in sorted(inputs)], [y])
    node.slots, node.intermediates = sorted(map(int, inputs)), intermediates(builder, job.inner)

    last = select(
        builder, Value.stored(y, order), [range(steps - 1, steps), range(batch), range(outputs)]
    )
    final_cell = _read_after(builder, inputs[Slot.CELL], last.tensor)
    y = builder.reverse(y, order.index(0)) if cell.reverse else y
    return [
        select(builder, Value.stored(y, order), [range(steps), range(batch), range(outputs)]),
        last.reshaped((batch, outputs)),
        Value.stored(final_cell),
    ]


def _read_after(builder: Builder, variable: graph.Tensor, result: graph.Tensor) -> graph.Tensor:
    """A copy of `variable` that depends on `result`.

    Nothing in the graph says that the LSTM writes it, so a delegate may move a plain copy earlier.
    """
    q, one = variable.q, builder.slice(result, [range(1)] * len(result.shape))
    one = builder.emit(Quantize(), [builder.reshape(one, (1,))], (1,), q, helper=True)
    least = builder.emit(
        Minimum(), [one, builder.scalar("least", -torch.inf, q)], (1,), q, helper=True
    )
    return builder.emit(Maximum(), [variable, least], variable.shape, q, helper=True)


def _bound_multiplier(source: QuantParams, weights: graph.Tensor, *bias: graph.Tensor) -> None:
    """From 2**15 up, any sum but zero saturates a gate. Far beyond, the kernel's shift fails."""
    if (excess := source.scale * weights.q.scale / (GATE_SCALE * 2**15)) > 1:
        for tensor in weights, *bias:
            tensor.quantization = QuantParams((tensor.q.scale / excess,))


def constants(
    builder: Builder,
    job: Lowering[RecurrentSettings],
    weights: Weights,
    x: QuantParams,
) -> dict[int, graph.Tensor]:
    """The operator's weights and biases, by slot."""
    cell, result = job.settings.cell, {}
    qparams = (weights.input.new_tensor(q.row) for q in (x, job.inner["hidden"]))
    row_scales = matrix_scales(job.spec, job.weight_quantizer, weights, *qparams)

    def add(slot: int, name: str, real: Tensor, scale: float, dtype: torch.dtype) -> float:
        q = QuantParams((scale,), bits=16 if dtype == torch.int16 else 8)
        levels = round_away(real / q.scale).clamp(-torch.iinfo(dtype).max, torch.iinfo(dtype).max)
        result[slot] = builder.constant(f"{builder.scope}.{name}", levels.to(dtype), q)
        return q.scale

    def vector_scale(real: Tensor) -> float:
        return max(float(real.abs().max()) / INT16_MAX, WEIGHT_SCALE_FLOOR)

    size = len(weights.input) // len(cell.gates)
    peepholes = iter(() if weights.peepholes is None else weights.peepholes.split(size))
    for position, gate in enumerate(cell.gates):
        rows, letter = slice(position * size, (position + 1) * size), "ifgo"[gate]
        first, second = (float(each[rows.start]) for each in row_scales[:2])
        first = add(
            Slot.INPUT_WEIGHTS + gate, f"weight_i{letter}", weights.input[rows], first, torch.int8
        )
        add(
            Slot.RECURRENT_WEIGHTS + gate,
            f"weight_h{letter}",
            weights.recurrent[rows],
            second,
            torch.int8,
        )
        if cell.peepholes and gate in PEEPHOLE_SLOTS:
            peephole = next(peepholes)
            add(
                PEEPHOLE_SLOTS[gate],
                f"weight_c{letter}",
                peephole,
                vector_scale(peephole),
                torch.int16,
            )
        bias, bias_scale = weights.biases(cell)[0][rows], first * x.scale
        if weights.norm is not None:  # the bias comes after the norm, with 10 more fraction bits
            scale = max(vector_scale(weights.norm[rows]), float(bias.abs().max()) * 2.0**-20)
            bias_scale = (
                add(
                    Slot.NORM_WEIGHTS + gate,
                    f"norm_{letter}",
                    weights.norm[rows],
                    scale,
                    torch.int16,
                )
                / 1024
            )
        add(Slot.BIASES + gate, f"bias_{letter}", bias, bias_scale, torch.int32)
        if weights.norm is None:
            _bound_multiplier(x, result[Slot.INPUT_WEIGHTS + gate], result[Slot.BIASES + gate])
            _bound_multiplier(job.inner["hidden"], result[Slot.RECURRENT_WEIGHTS + gate])
    if weights.projection is not None:
        scale = add(
            Slot.PROJECTION, "weight_hr", weights.projection, float(row_scales[2][0]), torch.int8
        )
        zeros = weights.projection.new_zeros(len(weights.projection))
        add(
            Slot.PROJECTION_BIAS,
            "bias_hr",
            zeros,
            scale * job.inner["unprojected"].scale,
            torch.int32,
        )
    return result


def intermediates(builder: Builder, scales: Mapping[str, QuantParams]) -> list[graph.Tensor]:
    default = QuantParams((GATE_SCALE,), bits=16)
    each = [scales.get(name, default) for name in GATE_NAMES]
    each.append(scales.get("unprojected", scales["hidden"]))
    return [builder.tensor(f"{builder.scope}/intermediate", (0,), q) for q in each]
