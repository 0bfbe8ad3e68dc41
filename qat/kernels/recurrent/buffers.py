"""What the kernels read and write, in the order that all back ends take it.

T is time, B batch, H cells and P outputs. A feature that is off has tensors of length zero.
"""

from typing import Any, NamedTuple

Buffer = Any  # a tensor, or the NumPy array over its memory

HIDDEN, CELL, UNPROJECTED = range(3)  # rows of `qparams`
RECURRENT_LIMIT, ACTIVATION_LIMIT = 4, 5  # entries of `limits`, after one for each gate's sum
NORM_EPS = 1e-5


class LstmInputs(NamedTuple):
    """Gates are in the order input, forget, candidate, output."""

    sums: Buffer  # [T, B, 4H], from the input
    h: Buffer  # [B, P]
    c: Buffer  # [B, H]
    weights: Buffer  # [4H, P]
    peepholes: Buffer  # [3, H]
    norm: Buffer  # [2, 4H], weight and bias
    projection: Buffer  # [P, H], or [0, H]
    active: (
        Buffer  # [T, B] int8; where it is zero, the states are carried over. Triton's may be off.
    )
    qparams: Buffer  # [3, 3]
    limits: Buffer  # [6]


class LstmTape(NamedTuple):
    """A raw value is one before rounding and clamping. Where not active, only states are kept."""

    ys: Buffer  # [T + 1, B, P]
    cells: Buffer  # [T + 1, B, H]
    gates: Buffer  # [T, B, 4H]
    raw_ys: Buffer  # [T, B, P]
    raw_cells: Buffer  # [T, B, H]
    unprojected: Buffer  # [T, B, H]
    raw_sums: Buffer  # [T, B, 4H], before the layer norm
    normalized: Buffer  # [T, B, 4H]
    inverse_deviations: Buffer  # [T, B, 4]


class LstmGradients(NamedTuple):
    sums: Buffer  # [T, B, 4H]
    h: Buffer  # [B, P]
    c: Buffer  # [B, H]
    raw_ys: Buffer  # [T, B, P], with a projection
    norm_outputs: Buffer  # [T, B, 4H]


class GruInputs(NamedTuple):
    """Gates are in the order reset, update, candidate."""

    sums: Buffer  # [T, B, 3H]
    h: Buffer  # [B, H]
    weights: Buffer  # [3H, H]
    bias: Buffer  # [3H]
    active: Buffer  # [T, B] int8
    qparams: Buffer  # [1, 3]; h stays within what it starts at and 1, so it is only rounded
    limits: Buffer  # [1], for every sum


class GruTape(NamedTuple):
    ys: Buffer  # [T + 1, B, H]
    gates: Buffer  # [T, B, 3H]
    partial: (
        Buffer  # [T, B, H]: the candidate's recurrent sum, or the state after a reset before it
    )


class GruGradients(NamedTuple):
    sums: Buffer  # [T, B, 3H]
    h: Buffer  # [B, H]
    candidate: Buffer  # [T, B, H], of the candidate's recurrent sum
