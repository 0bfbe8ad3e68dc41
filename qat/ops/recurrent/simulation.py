"""A recurrent layer in float: as it is, or rounded and saturated as its integer form will be."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.op import (
    WHOLE,
    Call,
    FakeQuantizer,
    FusedOpSpec,
)
from qat.kernels.fake_quant import fake_quantize
from qat.kernels.fast_paths import on_gpu
from qat.kernels.recurrent import fused
from qat.kernels.recurrent.buffers import GruInputs, LstmInputs
from qat.kernels.recurrent.reference import rnn
from qat.kernels.weights import round_rows, serves
from qat.numerics.scales import FUSED_CELL_LIMIT, INT16_MAX
from qat.ops.recurrent.cell import (
    GATE_NAMES,
    PORTABLE_SUM,
    Cell,
    Matrix,
    RecurrentSettings,
    Weights,
    matrices,
)
from qat.ops.recurrent.cell_range import cell_reach
from qat.quantizers.weights import WeightQuantizer
from qat.tflite.ops.lstm import GATE_SCALE


def fake_quantize_weights(call: Call, quantizer: FakeQuantizer, hidden_qparams: Tensor) -> Call:
    """Vectors are int16 or wider in the file, and are left as they are."""
    weights, weight_quantizer = Weights(*call.parameters), quantizer.weight_quantizer()  # type: ignore[arg-type]
    each = matrices(quantizer.spec, weights, quantizer.input_qparams(0), hidden_qparams)
    rounded = {name: _rounded(matrix, weight_quantizer) for name, matrix in each.items()}
    return call._replace(parameters=weights._replace(**rounded))


def _rounded(matrix: Matrix, quantizer: WeightQuantizer) -> Tensor:
    weight, bias, int8_scale, groups = matrix
    if not (type(quantizer) is WeightQuantizer and serves((weight, bias)) and on_gpu(weight)):
        return quantizer.fake_quantize(weight, matrix.scales(quantizer), 0)
    input_scale = weight.new_zeros(1) if int8_scale is None else int8_scale[None]
    given = (weight, bias), None, input_scale, 8, quantizer.limit
    rounded, scales = round_rows(*given, None, False)
    return rounded if groups == len(weight) else round_rows(*given, matrix.shared(scales), False)[0]


def simulate(
    call: Call[RecurrentSettings],
    spec: FusedOpSpec | None = None,
    qparams: Mapping[str, Tensor] | None = None,
) -> tuple[tuple[Tensor, ...], dict[str, list[Tensor]]]:
    """The outputs and final states, and by name the values that each range should cover.

    With no `spec`, nothing saturates. Qparams that are absent, or have no scale yet, do not round.
    """
    (cell, active), qparams, x = call.settings, qparams or {}, call.operands[0]
    dtype = torch.promote_types(x.dtype, torch.float32)
    weights = Weights(*(p if p is None else p.to(dtype) for p in call.parameters))  # type: ignore[arg-type]
    states = [state.to(dtype) for state in call.operands[1:]]
    observed = {name: [state] for name, state in zip(("hidden", "cell"), states, strict=False)}
    for index, name in enumerate(observed):
        if name in qparams:
            states[index] = fake_quantize(states[index], qparams[name])[0]

    active = x.new_ones(x.shape[:2], dtype=torch.int8) if active is None else active
    if cell.reverse:
        x, active = x.flip(0), active.flip(0)
    first_bias, second_bias = weights.biases(cell)
    sums = F.linear(x.to(dtype), weights.input, None if cell.layer_norm else first_bias).to(dtype)
    bounds, limits = _bounds(cell, qparams, sums), _limits(cell, spec, qparams, sums)
    with torch.autocast(x.device.type, enabled=False):
        if cell.is_lstm:
            given = _lstm_inputs(cell, weights, first_bias, sums, states, active, bounds, limits)
            y, c, (*raw, forgets) = fused.lstm(given)
            finals = y[-1], c
            _collect(cell, observed, given.sums, raw)
            observed[f"{WHOLE}cell"] = cells = observed["cell"]
            observed["cell"] = cell_reach(cells[0], cells[1], forgets, bounds[1, 2])
        elif cell.nonlinearity:
            is_relu = cell.nonlinearity == "relu"
            limit = bounds[0, 2] if is_relu else limits[0]
            y, terms = rnn(sums, states[0], weights.recurrent, active, bounds[0], limit, is_relu)
            finals = (y[-1],)  # type: ignore[assignment]
            observed["hidden"].append(terms if is_relu else y)
        else:
            buffers = (
                sums,
                states[0],
                weights.recurrent,
                second_bias,
                active,
                bounds[:1],
                limits[:1],
            )
            y = fused.gru(GruInputs(*buffers), cell.reset_after, cell.hard_sigmoid)
            finals = (y[-1],)  # type: ignore[assignment]
            observed["hidden"].append(y)
    y = y.flip(0) if cell.reverse else y
    return (y.to(x.dtype), *(final.to(x.dtype, copy=True) for final in finals)), observed


def _lstm_inputs(
    cell: Cell, weights: Weights, bias: Tensor, sums: Tensor, states: list[Tensor], *rest: Tensor
) -> LstmInputs:
    size = states[1].shape[1]

    def whole(rows: Tensor, axis: int = 0, sign: int = -1) -> Tensor:
        """A coupled input gate is the forget gate of the negated sum."""
        return torch.cat([sign * rows.narrow(axis, 0, size), rows], axis) if cell.cifg else rows

    peepholes, norm, projection = (sums.new_empty(0, size) for _ in range(3))
    if weights.peepholes is not None:
        peepholes = whole(weights.peepholes).view(3, size)
    if weights.norm is not None:
        norm = torch.stack([whole(weights.norm, 0, 1), whole(bias)])
    if weights.projection is not None:
        projection = weights.projection
    h, c = states
    recurrent = whole(weights.recurrent)
    return LstmInputs(whole(sums, 2), h, c, recurrent, peepholes, norm, projection, *rest)


def _collect(
    cell: Cell, observed: dict[str, list[Tensor]], sums: Tensor, raw: list[Tensor]
) -> None:
    raw_ys, raw_cells, raw_unprojected, raw_sums = raw
    for name, value, clip in (
        ("hidden", raw_ys, cell.proj_clip),
        ("cell", raw_cells, cell.cell_clip),
    ):
        observed[name].append(value.clamp(-clip, clip) if clip else value)
    observed["unprojected"] = [raw_unprojected]
    if cell.layer_norm:  # the input's part saturates at the same scale as the whole
        for name, *values in zip(GATE_NAMES, sums.chunk(4, 2), raw_sums.chunk(4, 2), strict=True):
            observed[name] = values


def _bounds(cell: Cell, qparams: Mapping[str, Tensor], like: Tensor) -> Tensor:
    """Rows of (scale, low, high) for the kernels."""
    unknown = like.new_zeros(3)
    rows = torch.stack([qparams.get(name, unknown) for name in ("hidden", "cell", "unprojected")])
    scale = rows[:, :1]
    ends, is_free = rows[:, 1:] * scale, scale[:, 0] == 0
    ends[:, 0].masked_fill_(is_free, -math.inf)
    ends[:, 1].masked_fill_(is_free, math.inf)
    for index, clip in enumerate((cell.proj_clip, cell.cell_clip)):
        if clip:
            ends[index, 0].clamp_(min=-clip)
            ends[index, 1].clamp_(max=clip)
    return torch.cat([scale, ends], 1).to(like.dtype)


def _limits(
    cell: Cell, spec: FusedOpSpec | None, qparams: Mapping[str, Tensor], like: Tensor
) -> Tensor:
    """Where each gate's sum saturates, then the recurrent product and the activations' input."""
    if spec is None:
        return like.new_full((6,), math.inf)
    is_fused = spec.form == "fused"
    limits = like.new_full((6,), INT16_MAX * (GATE_SCALE if is_fused else PORTABLE_SUM.scale))
    if is_fused and not spec.target.saturates_recurrent_product:
        limits[4].fill_(math.inf)  # an assignment would wait for a GPU
    if is_fused and not cell.layer_norm:  # it may have outgrown the fused op
        is_stepwise = qparams["cell"][0] > FUSED_CELL_LIMIT * 2.0**-15
        limits.masked_fill_(is_stepwise, INT16_MAX * PORTABLE_SUM.scale)
    if cell.layer_norm:
        scales = torch.stack([qparams[GATE_NAMES[max(gate, cell.cifg)]][0] for gate in range(4)])
        limits[:4] = (INT16_MAX * scales).where(scales > 0, math.inf)
    return limits
