"""What describes a recurrent layer: its variant, its form in the file, and its scales."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from qat.numerics.estimators import weight_reach
from qat.numerics.scales import INT8_STEPS, Format, Quantization, weight_scales
from qat.ops.base import Layer, Uncovered

# The portable form's sums, at which LOGISTIC and TANH rescale by exactly 4, and its cell. At these
# scales every runtime, optimized or not, gives the same bits.
PORTABLE_SUM = Quantization((1 / 3072,), bits=16)
PORTABLE_CELL = Quantization((2.0**-10,), bits=16)
# Unrolled, each step costs about 2 kB of file. Arm's Vela compiles that form, and not WHILE.
MOST_UNROLLED_STEPS = 32

Kind = Format | Quantization  # observed, or fixed
GATE_NAMES = "input gate", "forget gate", "candidate", "output gate"


class Cell(NamedTuple):
    """The settings of one layer in one direction. A clip of zero is none."""

    is_lstm: bool
    label: str = ""  # such as "l1_reverse"; none for a cell module
    reverse: bool = False
    projects: bool = False
    peepholes: bool = False
    cifg: bool = False
    layer_norm: bool = False
    cell_clip: float = 0.0
    proj_clip: float = 0.0
    reset_after: bool = True
    hard_sigmoid: bool = False

    @property
    def gates(self) -> range:
        """Those that have weights, in the order of the rows."""
        return range(self.cifg, 4) if self.is_lstm else range(3)


class Weights(NamedTuple):
    input: Tensor
    recurrent: Tensor
    input_bias: Tensor | None = None
    recurrent_bias: Tensor | None = None
    projection: Tensor | None = None
    peepholes: Tensor | None = None  # of the input, forget and output gates
    norm: Tensor | None = None
    learned: Tensor | None = None  # the step of the matrices

    def biases(self, cell: Cell) -> tuple[Tensor, Tensor]:
        """Of the input and recurrent products. An LSTM's two are added into the first."""
        zeros = self.input.new_zeros(len(self.input))
        first, second = (zeros if b is None else b for b in (self.input_bias, self.recurrent_bias))
        return (first + second, zeros) if cell.is_lstm else (first, second)


def choose_form(layer: Layer, wanted: str) -> tuple[str, str]:
    """The form and the reason for it. "portable" is unrolled or a loop, by the length."""
    cell = Cell(*layer.settings)
    extras = [name for name in ("peepholes", "cifg", "layer_norm") if getattr(cell, name)]
    extras += ["a projection"] * cell.projects
    obstacle = None
    if not layer.quantized:
        obstacle = "a rule keeps it in float"
    elif not cell.is_lstm:
        obstacle = "there is no fused GRU"
    elif (layer.bits, layer.weight_bits) != (8, 8):
        obstacle = "the fused op takes only int8 activations and weights"
    elif layer.target == "micro" and extras:
        obstacle = f"the fused op of target 'micro' cannot have {' or '.join(extras)}"

    if obstacle and (wanted == "fused" or cell.layer_norm):
        need = (
            "layer_norm exists only in the fused op" if cell.layer_norm else "'fused' is asked for"
        )
        raise Uncovered(f"{need}, but {obstacle}")
    if cell.layer_norm and wanted in ("unrolled", "loop"):
        raise Uncovered(f"layer_norm exists only in the fused op, but {wanted!r} is asked for")
    if wanted != "auto":
        return wanted, "the config asks for it"
    if cell.peepholes and cell.projects and not cell.layer_norm:
        obstacle = obstacle or "with peepholes, the fused op would need the projection padded"
    return ("portable", obstacle) if obstacle else ("fused", "the fused op expresses it exactly")


def form_at(layer: Layer, steps: int) -> str:
    if layer.form == "portable":
        return "unrolled" if steps <= MOST_UNROLLED_STEPS else "loop"
    return layer.form


def scale_kinds(layer: Layer) -> dict[str, Kind]:
    """How each tensor inside the layer is quantized. The states come first."""
    cell = Cell(*layer.settings)
    if layer.form != "fused":
        return {"hidden": Format.INT16_POWER, **({"cell": PORTABLE_CELL} if cell.is_lstm else {})}
    # The kernel's `proj_clip` ignores the zero point, and its projection mirrors the one before.
    hidden = Format.INT8_SYMMETRIC if cell.proj_clip else Format.INT8_STATE
    kinds: dict[str, Kind] = {"hidden": hidden, "cell": Format.INT16_POWER}
    if cell.projects:
        kinds["unprojected"] = Format.INT8_BALANCED
    if cell.layer_norm:
        kinds.update({GATE_NAMES[gate]: Format.INT16 for gate in cell.gates})
    return kinds


def row_scales(
    layer: Layer,
    weight: Tensor,
    bias: Tensor | None,
    grid: Tensor | None,
    groups: int,
    learned: Tensor | None,
) -> Tensor:
    """A scale for each row, the same within each of `groups`, for an input on `grid`."""
    magnitudes = weight.detach().abs()
    bias = magnitudes.new_zeros(len(weight)) if bias is None else bias.detach()
    # An int16 input's bias is an int64, with room to spare at the scale of an int8 input.
    step = math.inf if grid is None else grid[0] * (grid[2] - grid[1]) / INT8_STEPS
    step = step.where(step > 0, math.inf) if isinstance(step, Tensor) else step
    peak = weight_reach(magnitudes, layer.weight_bits, layer.clips_weights, learned)
    scales = weight_scales(peak, magnitudes.sum(1), bias, step, True, layer.weight_bits)
    return scales.view(groups, -1).amax(1).repeat_interleave(len(weight) // groups)


def matrix_scales(
    layer: Layer, weights: Weights, x_grid: Tensor, h_grid: Tensor
) -> list[torch.Tensor]:
    """The row scales of the input, recurrent and any projection weights.

    The fused op has one scale a gate. The portable form has one a row.
    """
    cell, fused = Cell(*layer.settings), layer.form == "fused"
    groups = len(cell.gates) if fused else len(weights.input)
    first, second = (None, None) if cell.layer_norm else weights.biases(cell)
    scales = [
        row_scales(layer, weights.input, first, x_grid, groups, weights.learned),
        row_scales(layer, weights.recurrent, second, h_grid, groups, weights.learned),
    ]
    if (projection := weights.projection) is not None:
        groups = 1 if fused else len(projection)
        scales.append(row_scales(layer, projection, None, None, groups, weights.learned))
    return scales
