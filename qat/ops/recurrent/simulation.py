"""A recurrent layer in float: as it is, or rounded and saturated as its integer form will be."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.kernels.fake_quant import fake_quantize
from qat.kernels.recurrent import fused
from qat.kernels.recurrent.buffers import GruInputs, LstmInputs
from qat.numerics.scales import INT16_MAX, weight_limit
from qat.ops.base import Call, Layer
from qat.ops.recurrent.cell import GATE_NAMES, PORTABLE_SUM, Cell, Weights, matrix_scales
from qat.tflite.ops.lstm import GATE_SCALE


def round_weights(
    layer: Layer, call: Call, x_grid: Tensor, h_grid: Tensor, log_scale: Tensor | None = None
) -> Call:
    """Vectors are int16 or wider in the file, and are left as they are."""
    weights = Weights(*call.parameters)  # type: ignore[arg-type]
    rounded = {}
    scales = matrix_scales(layer, weights, x_grid, h_grid)
    for name, steps in zip(("input", "recurrent", "projection"), scales, strict=False):
        limit = torch.full_like(steps, weight_limit(layer.weight_bits))
        grids = torch.stack([steps, -limit, limit], dim=1).float()
        rounded[name] = fake_quantize(getattr(weights, name), grids, 0, log_scale=log_scale)[0]
    return call._replace(parameters=weights._replace(**rounded))


def simulate(
    call: Call, layer: Layer | None = None, grids: Mapping[str, Tensor] | None = None
) -> tuple[tuple[Tensor, ...], dict[str, list[Tensor]]]:
    """The outputs and final states, and by name the values that each range should cover.

    With no `layer`, nothing saturates. A grid that is absent, or has no scale yet, does not round.
    """
    cell, grids, x = Cell(*call.settings), grids or {}, call.operands[0]
    dtype = torch.promote_types(x.dtype, torch.float32)
    weights = Weights(*(p if p is None else p.to(dtype) for p in call.parameters))  # type: ignore[arg-type]
    states = [state.to(dtype) for state in call.operands[1:]]
    seen = {name: [state] for name, state in zip(("hidden", "cell"), states, strict=False)}
    for index, name in enumerate(seen):
        if name in grids:
            states[index] = fake_quantize(states[index], grids[name])[0]

    active = x.new_ones(x.shape[:2], dtype=torch.int8) if call.extra is None else call.extra
    if cell.reverse:
        x, active = x.flip(0), active.flip(0)
    first_bias, second_bias = weights.biases(cell)
    sums = F.linear(x.to(dtype), weights.input, None if cell.layer_norm else first_bias).to(dtype)
    bounds, limits = _bounds(cell, grids, sums), _limits(cell, layer, grids, sums)
    with torch.autocast(x.device.type, enabled=False):
        if cell.is_lstm:
            given = _lstm_inputs(cell, weights, first_bias, sums, states, active, bounds, limits)
            y, c, raw = fused.lstm(given)
            finals = y[-1], c
            _note(cell, seen, given.sums, raw)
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
            seen["hidden"].append(y)
    y = y.flip(0) if cell.reverse else y
    return (y.to(x.dtype), *(final.to(x.dtype, copy=True) for final in finals)), seen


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


def _note(cell: Cell, seen: dict[str, list[Tensor]], sums: Tensor, raw: list[Tensor]) -> None:
    raw_ys, raw_cells, raw_unprojected, raw_sums = raw
    for name, value, clip in (
        ("hidden", raw_ys, cell.proj_clip),
        ("cell", raw_cells, cell.cell_clip),
    ):
        seen[name].append(value.clamp(-clip, clip) if clip else value)
    seen["unprojected"] = [raw_unprojected]
    if cell.layer_norm:  # the input's part saturates at the same scale as the whole
        for name, *values in zip(GATE_NAMES, sums.chunk(4, 2), raw_sums.chunk(4, 2), strict=True):
            seen[name] = values


def _bounds(cell: Cell, grids: Mapping[str, Tensor], like: Tensor) -> Tensor:
    """Rows of (scale, low, high) for the kernels."""
    rows = []
    for name, clip in ("hidden", cell.proj_clip), ("cell", cell.cell_clip), ("unprojected", 0):
        grid, limit = grids.get(name, like.new_zeros(3)), clip or math.inf
        low, high = (
            (grid[i] * grid[0]).where(grid[0] > 0, s * limit) for i, s in ((1, -1), (2, 1))
        )
        rows.append(torch.stack([grid[0], low.clamp(min=-limit), high.clamp(max=limit)]))
    return torch.stack(rows).to(like.dtype)


def _limits(cell: Cell, layer: Layer | None, grids: Mapping[str, Tensor], like: Tensor) -> Tensor:
    """Where each gate's sum saturates, then the recurrent product and the activations' input."""
    if layer is None:
        return like.new_full((6,), math.inf)
    is_fused = layer.form == "fused"
    limits = like.new_full((6,), INT16_MAX * (GATE_SCALE if is_fused else PORTABLE_SUM.scale))
    if is_fused and layer.target != "micro":
        limits[4] = math.inf
    if cell.layer_norm:
        scales = torch.stack([grids[GATE_NAMES[max(gate, cell.cifg)]][0] for gate in range(4)])
        limits[:4] = (INT16_MAX * scales).where(scales > 0, math.inf)
    return limits
