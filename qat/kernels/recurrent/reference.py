"""The plain PyTorch back end: the definition of each kernel, differentiated by autograd."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.kernels.recurrent.buffers import (
    ACTIVATION_LIMIT,
    CELL,
    HIDDEN,
    NORM_EPS,
    RECURRENT_LIMIT,
    UNPROJECTED,
    GruInputs,
    LstmInputs,
)


def _passing(value: Tensor, x: Tensor) -> Tensor:
    return value.detach() + (x - x.detach())


def _saturated(x: Tensor, limit: Tensor) -> Tensor:
    return _passing(x.clamp(-limit, limit), x)


def _rounded(x: Tensor, qparams: Tensor) -> Tensor:
    scale, low, high = qparams
    value = ((x * scale.reciprocal() + 0.5).floor() * scale).where(scale > 0, x).clamp(low, high)
    return _passing(value, x * ((low <= x) & (x <= high)))


def lstm(given: LstmInputs) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The outputs, the last cell, and raw outputs, cells, unprojected outputs, sums and forgets."""
    h, c, limits = given.h, given.c, given.limits
    ys, raw = [], []

    def gate(index: int, x: Tensor, u: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        limit = limits[index]
        total = _saturated(x.chunk(4, 1)[index], limit)
        total = total + _saturated(u.chunk(4, 1)[index], limits[RECURRENT_LIMIT])
        if len(given.peepholes) and index != 2:
            total = _saturated(total, limit) + given.peepholes[min(index, 2)] * cell
        a = total
        if len(given.norm):
            weight, bias = given.norm.chunk(4, 1)[index]
            a = F.layer_norm(_saturated(total, limit), weight.shape, weight, bias, NORM_EPS)
        a = _saturated(a, limits[ACTIVATION_LIMIT])
        return a.tanh() if index == 2 else a.sigmoid(), total

    for x, active in zip(given.sums, given.active.bool()[..., None], strict=True):
        u = F.linear(h, given.weights)
        (i, f, g), sums = zip(*(gate(index, x, u, c) for index in range(3)), strict=True)
        raw_c = f * c + i * g
        new_c = _rounded(raw_c, given.qparams[CELL])
        o, last_sum = gate(3, x, u, new_c)
        raw_y = raw_m = o * new_c.tanh()
        if len(given.projection):
            m = _passing(_rounded(raw_m, given.qparams[UNPROJECTED]), raw_m)
            raw_y = F.linear(m, given.projection)
        h, c = _rounded(raw_y, given.qparams[HIDDEN]).where(active, h), new_c.where(active, c)
        ys.append(h)
        values = raw_y, raw_c, raw_m, torch.cat([*sums, last_sum], 1), f
        raw.append([value.detach().where(active, 0) for value in values])
    return torch.stack(ys), c, list(map(torch.stack, zip(*raw, strict=True)))


def gru(given: GruInputs, reset_after: bool, hard: bool) -> Tensor:
    h, (limit,), size = given.h, given.limits, given.h.shape[1]
    weights, biases = given.weights.split(2 * size), given.bias.split(2 * size)
    ys = []
    for x, active in zip(
        _saturated(given.sums, limit), given.active.bool()[..., None], strict=True
    ):
        total = x[:, : 2 * size] + _saturated(F.linear(h, weights[0], biases[0]), limit)
        r, z = (F.hardsigmoid if hard else torch.sigmoid)(_saturated(total, limit)).chunk(2, 1)
        u = _saturated(F.linear(h if reset_after else r * h, weights[1], biases[1]), limit)
        n = _saturated(x[:, 2 * size :] + (r * u if reset_after else u), limit).tanh()
        raw = n + z * (h - n)
        h = _passing(_rounded(raw, given.qparams[HIDDEN]), raw).where(active, h)
        ys.append(h)
    return torch.stack(ys)


def rnn(
    sums: Tensor,
    h: Tensor,
    weights: Tensor,
    active: Tensor,
    qparams: Tensor,
    limit: Tensor,
    is_relu: bool,
) -> tuple[Tensor, Tensor]:
    """The outputs, and each step's two products and their sum before any of them saturates.

    A step is so little work that it has no kernel.
    """
    counts, ys, products = active.bool()[..., None], [], []
    for x, is_active in zip(_saturated(sums, limit), counts, strict=True):
        products.append(F.linear(h, weights))
        total = _saturated(x + _saturated(products[-1], limit), limit)
        raw = total.relu() if is_relu else total.tanh()
        h = _passing(_rounded(raw.detach(), qparams), raw).where(is_active, h)
        ys.append(h)
    first, second = sums.detach(), torch.stack(products).detach()
    return torch.stack(ys), torch.stack([first, second, first + second]).where(counts, 0)
