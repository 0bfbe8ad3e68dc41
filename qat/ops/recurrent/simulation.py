"""A recurrent layer in float: as it is, or rounded and saturated as its integer form will be."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.op import (
    WHOLE,
    Call,
    FakeQuantizer,
    FusedOpSpec,
)
from qat.kernels.fake_quant import FUSED_DTYPES, fake_quantize, is_eager
from qat.kernels.fast_paths import gpu, on_gpu
from qat.kernels.recurrent import fused
from qat.kernels.recurrent.buffers import GruInputs, LstmInputs
from qat.kernels.recurrent.reference import rnn
from qat.numerics.scales import FUSED_CELL_LIMIT, INT16_MAX
from qat.ops.recurrent.cell import (
    GATE_NAMES,
    PORTABLE_SUM,
    Cell,
    RecurrentSettings,
    Weights,
    matrices,
)
from qat.ops.recurrent.cell_range import CONSTANTS, cell_reach
from qat.tflite.ops.lstm import GATE_SCALE

_BOUNDED = "hidden", "cell", "unprojected"
_STEPWISE = FUSED_CELL_LIMIT * 2.0**-15  # a cell with a greater scale has outgrown the fused op
_STEPWISE_LIMIT = INT16_MAX * PORTABLE_SUM.scale


def fake_quantize_weights(call: Call, quantizer: FakeQuantizer, hidden_qparams: Tensor) -> Call:
    """Vectors are int16 or wider in the file, and are left as they are."""
    weights, weight_quantizer = Weights(*call.parameters), quantizer.weight_quantizer()  # type: ignore[arg-type]
    each = matrices(quantizer.spec, weights, quantizer.input_qparams(0), hidden_qparams)
    rounded = {
        name: weight_quantizer.fake_quantize(matrix.weight, matrix.scales(weight_quantizer), 0)
        for name, matrix in each.items()
    }
    return call._replace(parameters=weights._replace(**rounded))


def simulate_and_observe(
    call: Call, quantizer: FakeQuantizer, qparams: Mapping[str, Tensor]
) -> tuple[Tensor, ...]:
    """In training, with weights that are already rounded."""
    x, cell, rows = call.operands[0], call.settings.cell, None
    has_only_states = not (cell.layer_norm or cell.projects or cell.nonlinearity)
    if has_only_states and _has_kernels(x):
        found = [quantizer.inner_row(name, x) for name in qparams]
        rows = [row for row in found if row is not None]
        rows = rows if len(rows) == len(found) else None
    results, values = simulate(call, quantizer.spec, qparams, rows)
    if not rows:  # or else the kernels have observed the states
        quantizer.observe_inner(values)
    return results


def _has_kernels(x: Tensor) -> bool:
    return is_eager(x) and on_gpu(x) and x.dtype in FUSED_DTYPES and x.numel() > 0


def simulate(
    call: Call[RecurrentSettings],
    spec: FusedOpSpec | None = None,
    qparams: Mapping[str, Tensor] | None = None,
    rows: Sequence[Tensor] | None = None,
) -> tuple[tuple[Tensor, ...], dict[str, list[Tensor]]]:
    """The outputs and final states, and by name the values that each range should cover.

    With no `spec`, nothing saturates. Qparams that are absent, or have no scale yet, do not round.
    With `rows` of (min, max) for the states, a GPU's kernel widens those, and no value counts.
    """
    (cell, active), qparams, x = call.settings, qparams or {}, call.operands[0]
    dtype = torch.promote_types(x.dtype, torch.float32)
    weights = Weights(*(p if p is None else p.to(dtype) for p in call.parameters))  # type: ignore[arg-type]
    states = [state.to(dtype) for state in call.operands[1:]]
    observed = {name: [state] for name, state in zip(("hidden", "cell"), states, strict=False)}
    bounds, limits, spare = _bounds_and_limits(cell, spec, qparams, states[0])
    for index, name in enumerate(observed):
        if name in qparams:
            seen = rows[0] if rows and name == "hidden" else spare
            states[index] = fake_quantize(states[index], qparams[name], seen=seen)[0]

    if cell.reverse:
        x, active = x.flip(0), active if active is None else active.flip(0)
    if active is None:
        active = x.new_ones((0, 0) if rows else x.shape[:2], dtype=torch.int8)
    bias = weights.first_bias(cell)
    frames = x.to(dtype).contiguous()  # or adding the bias would be a pass of its own
    sums = F.linear(frames, weights.input, None if cell.layer_norm else bias).to(dtype)
    with torch.autocast(x.device.type, enabled=False):
        if cell.is_lstm:
            given = _lstm_inputs(cell, weights, bias, sums, states, active, bounds, limits)
            y, c, (*raw, forgets) = fused.lstm(given)
            if rows:
                tensors = observed["cell"][0], raw[1], forgets, bounds
                gpu().observe_lstm(raw[0], *tensors, rows, cell.cell_clip or math.inf, CONSTANTS)
            else:
                _collect(cell, observed, given.sums, raw)
                observed[f"{WHOLE}cell"] = cells = observed["cell"]
                observed["cell"] = cell_reach(cells[0], cells[1], forgets, bounds[1, 2])
        elif cell.nonlinearity:
            is_relu = cell.nonlinearity == "relu"
            limit = bounds[0, 2] if is_relu else limits[0]
            y, terms = rnn(sums, states[0], weights.recurrent, active, bounds[0], limit, is_relu)
            observed["hidden"].append(terms if is_relu else y)
        else:
            recurrent = weights.recurrent, weights.biases(cell)[1]
            inputs = GruInputs(sums, states[0], *recurrent, active, bounds[:1], limits[:1])
            y = fused.gru(inputs, cell.reset_after, cell.hard_sigmoid)
            observed["hidden"].append(y)
            if rows:
                gpu().observe(y, rows[0])
    finals = y[-1].to(x.dtype, copy=True), *([c.to(x.dtype)] if cell.is_lstm else [])
    y = y.flip(0) if cell.reverse else y
    return (y.to(x.dtype), *finals), observed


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


def _bounds_and_limits(
    cell: Cell, spec: FusedOpSpec | None, qparams: Mapping[str, Tensor], like: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Also, from a GPU's kernel, a row for extremes that nothing will read."""
    if spec is None or cell.layer_norm or not _has_kernels(like):
        return _bounds(cell, qparams, like), _limits(cell, spec, qparams, like), None
    rows = [qparams.get(name) for name in _BOUNDED]
    clips = cell.proj_clip or math.inf, cell.cell_clip or math.inf
    return gpu().recurrent_bounds(*rows, clips, (*_sum_limits(spec), _STEPWISE, _STEPWISE_LIMIT))


def _sum_limits(spec: FusedOpSpec) -> tuple[float, float]:
    """Of the gates, and of the recurrent product."""
    if spec.form != "fused":
        return _STEPWISE_LIMIT, _STEPWISE_LIMIT
    limit = INT16_MAX * GATE_SCALE
    return limit, limit if spec.target.saturates_recurrent_product else math.inf


def _bounds(cell: Cell, qparams: Mapping[str, Tensor], like: Tensor) -> Tensor:
    """Rows of (scale, low, high) for the kernels."""
    unknown = like.new_zeros(3)
    rows = torch.stack([qparams.get(name, unknown) for name in _BOUNDED])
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
    limit, recurrent_limit = _sum_limits(spec)
    limits = like.new_full((6,), limit)
    limits[4].fill_(recurrent_limit)  # an assignment would wait for a GPU
    if spec.form == "fused" and not cell.layer_norm:
        limits.masked_fill_(qparams["cell"][0] > _STEPWISE, _STEPWISE_LIMIT)
    if cell.layer_norm:
        scales = torch.stack([qparams[GATE_NAMES[max(gate, cell.cifg)]][0] for gate in range(4)])
        limits[:4] = (INT16_MAX * scales).where(scales > 0, math.inf)
    return limits
