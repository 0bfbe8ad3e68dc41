"""What describes a recurrent layer: its variant, its form in the file, and its scales."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from qat.config import MOST_UNROLLED_STEPS
from qat.core.op import (
    FusedOpSpec,
    UnsupportedOp,
)
from qat.numerics.scales import FUSED_CELL_LIMIT, INT8_STEPS, QScheme, QuantParams
from qat.quantizers.weights import WeightQuantizer
from qat.tflite.accelerator import leaves_to_cpu
from qat.tflite.costs import LOOP_COPIES, OP_BYTES, packing_pays, weighs_bytes
from qat.tflite.ops import While
from qat.tflite.ops.lstm import CARRIED_STATE, LSTM_FEATURES, SequenceLstm
from qat.tflite.target import Kernel

# The portable form's sums, at which LOGISTIC and TANH rescale by exactly 4. At this scale
# every runtime, optimized or not, gives the same bits.
PORTABLE_SUM = QuantParams((1 / 3072,), bits=16)

Kind = QScheme | QuantParams  # observed, or fixed
GATE_NAMES = "input gate", "forget gate", "candidate", "output gate"
_STEP_OPS = {"lstm": 12, "gru": 14, "rnn": 3}
_LOOP_OPS = 13  # its own few, and as many as its subgraphs and carried tensors cost
_ROW_BYTES = 40  # two int64 biases, four scales and a zero point


class Widths(NamedTuple):
    """Of a layer's input, of the sums of all its gates, and of its output."""

    inputs: int
    sums: int
    outputs: int


class Cell(NamedTuple):
    """The variant of one layer in one direction. A clip of zero is none."""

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
    nonlinearity: str = ""  # "tanh" or "relu" for a plain RNN, which has no gates
    widths: Widths | None = None  # known from its first call on

    @property
    def kind(self) -> str:
        return "rnn" if self.nonlinearity else "lstm" if self.is_lstm else "gru"

    @property
    def gates(self) -> range:
        """Those that have weights, in the order of the rows."""
        return range(self.cifg, 4) if self.is_lstm else range(1 if self.nonlinearity else 3)


class RecurrentSettings(NamedTuple):
    cell: Cell
    active: Tensor | None = None  # [time, batch]: the steps that count, in a packed sequence


class Weights(NamedTuple):
    input: Tensor
    recurrent: Tensor
    input_bias: Tensor | None = None
    recurrent_bias: Tensor | None = None
    projection: Tensor | None = None
    peepholes: Tensor | None = None  # of the input, forget and output gates
    norm: Tensor | None = None

    def biases(self, cell: Cell) -> tuple[Tensor, Tensor]:
        """Of the input and recurrent products. Only a GRU must keep the two apart."""
        second = self.recurrent_bias if cell.kind == "gru" else None
        return self.first_bias(cell), self._or_zeros(second)

    def first_bias(self, cell: Cell) -> Tensor:
        first = self._or_zeros(self.input_bias)
        return first if cell.kind == "gru" else first + self._or_zeros(self.recurrent_bias)

    def _or_zeros(self, bias: Tensor | None) -> Tensor:
        return self.input.new_zeros(len(self.input)) if bias is None else bias


def choose_form(spec: FusedOpSpec, wanted: str) -> tuple[str, str]:
    """The form and the reason for it. "stepwise" is unrolled or a loop, by its costs."""
    cell = spec.settings.cell
    uses = cell.peepholes, cell.cifg, cell.layer_norm, cell.projects
    features = tuple(itertools.compress(LSTM_FEATURES, uses))
    lacking = [
        feature
        for feature in features
        if spec.target.missing(Kernel(SequenceLstm.code, "int8", (feature,)))
    ]
    obstacle = None
    if not spec.quantized:
        obstacle = "a rule keeps it in float"
    elif not cell.is_lstm:
        obstacle = f"there is no fused {cell.kind.upper()}"
    elif (spec.bits, spec.weight_bits) != (8, 8):
        obstacle = "the fused op takes only int8 activations and weights"
    elif not spec.target.has(SequenceLstm.code, "int8"):
        obstacle = f"target {spec.target.name!r} has no fused op"
    elif lacking:
        obstacle = f"the fused op of target {spec.target.name!r} cannot have {' or '.join(lacking)}"

    if obstacle and (wanted == "fused" or cell.layer_norm):
        need = (
            "layer_norm exists only in the fused op" if cell.layer_norm else "'fused' is asked for"
        )
        raise UnsupportedOp(f"{need}, but {obstacle}")
    if cell.layer_norm and wanted in ("unrolled", "loop"):
        raise UnsupportedOp(f"layer_norm exists only in the fused op, but {wanted!r} is asked for")
    if wanted != "auto":
        return wanted, "the config asks for it"
    if cell.peepholes and cell.projects and not cell.layer_norm:
        obstacle = obstacle or "with peepholes, the fused op would need the projection padded"
    # Whether the file will stream is not known yet, and `eval()` must equal it either way.
    for runtime in spec.target.exact_on:
        if runtime.missing(Kernel(SequenceLstm.code, "int8", (CARRIED_STATE,))):
            obstacle = obstacle or f"the fused op could not stream on {runtime.name}"
        if runtime.missing(Kernel(SequenceLstm.code, "int8", features)) and not cell.layer_norm:
            obstacle = obstacle or f"the fused op would not be exact on {runtime.name}"
    return ("stepwise", obstacle) if obstacle else ("fused", "the fused op expresses it exactly")


def displaces_fused_op(spec: FusedOpSpec) -> bool:
    """Whether only its int4 weights keep `auto` from the fused op."""
    return spec.weight_bits == 4 and choose_form(spec._replace(weight_bits=8), "auto")[0] == "fused"


def is_smaller_fused(spec: FusedOpSpec) -> bool:
    """Whether a loop, and scales for each row, would take more bytes than its int4 weights save."""
    if (widths := spec.settings.cell.widths) is None or not displaces_fused_op(spec):
        return False
    weights = widths.sums * (widths.inputs + widths.outputs)
    return not packing_pays(weights, _STEP_OPS["lstm"] + _LOOP_OPS, _ROW_BYTES * widths.sums)


def outgrows_fused_op(spec: FusedOpSpec, inner: Mapping[str, QuantParams]) -> bool:
    """Whether the layer must run step by step after all, with the fused op's types and weights."""
    return spec.form == "fused" and inner["cell"].scale * 2**15 > FUSED_CELL_LIMIT


def form_at(spec: FusedOpSpec, inner: Mapping[str, QuantParams], steps: int, batch: int = 1) -> str:
    form = "stepwise" if outgrows_fused_op(spec, inner) else spec.form
    if form == "stepwise":
        return stepwise_form(spec, steps, batch)[0]
    return "unrolled" if (form, steps) == ("loop", 1) else form


def stepwise_form(spec: FusedOpSpec, steps: int, batch: int) -> tuple[str, str]:
    """Unrolled or a loop, which give the same integers, and the reason."""
    if steps == 1:  # if it is a cell's, the loop is the model's own
        return "unrolled", "one step needs no loop"
    if leaves_to_cpu(spec.target, While.code, "int32"):
        return "unrolled", "the NPU would leave a loop to the CPU"
    if steps > MOST_UNROLLED_STEPS:
        return "loop", f"sequences of over {MOST_UNROLLED_STEPS} steps take a loop"
    if not spec.has_fixed_batch:
        return "unrolled", "a loop's batch could not be resized"
    if displaces_fused_op(spec):
        return "loop", "unrolled, it could be larger than that op with int8 weights"
    if not weighs_bytes(spec.target):
        return "unrolled", f"sequences of up to {MOST_UNROLLED_STEPS} steps are unrolled for speed"
    saved = _saved_by_loop(spec, steps, batch)
    reason = f"this form takes about {abs(saved) / 1000:.1f} kB less file and arena than the other"
    return "loop" if saved > 0 else "unrolled", reason


def _saved_by_loop(spec: FusedOpSpec, steps: int, batch: int) -> int:
    """Bytes of file and arena. A loop has one step's ops and sums, but copies its ends."""
    cell = spec.settings.cell
    size, given = (2, spec.bits // 8) if spec.quantized else (4, 4)
    x, sums, y = (steps * batch * size * width for width in cell.widths)
    unrolled = steps * _STEP_OPS[cell.kind] * OP_BYTES + 2 * max(x, sums)
    ends = LOOP_COPIES * (x * given // size + y)
    return unrolled - ((_STEP_OPS[cell.kind] + _LOOP_OPS) * OP_BYTES + ends + 2 * sums // steps)


def inner_tensors(spec: FusedOpSpec) -> dict[str, Kind]:
    """How each tensor inside the layer is quantized. The states come first."""
    cell = spec.settings.cell
    if cell.nonlinearity == "relu":  # nothing bounds it, and its sums have the same scale
        return {"hidden": QScheme.INT16}
    if spec.form != "fused":
        cells = {"cell": QScheme.INT16_WIDE_CELL} if cell.is_lstm else {}
        return {"hidden": QScheme.INT16_POWER, **cells}
    # The kernel's `proj_clip` ignores the zero point, and its projection mirrors the one before.
    hidden = QScheme.INT8_SYMMETRIC if cell.proj_clip else QScheme.INT8_STATE
    kinds: dict[str, Kind] = {"hidden": hidden, "cell": QScheme.INT16_CELL}
    if cell.projects:
        kinds["unprojected"] = QScheme.INT8_BALANCED
    if cell.layer_norm:  # which has no other form to turn to
        kinds["cell"] = QScheme.INT16_POWER
        kinds.update({GATE_NAMES[gate]: QScheme.INT16 for gate in cell.gates})
    return kinds


class Matrix(NamedTuple):
    """A matrix of weights, with all that its scales depend on."""

    weight: Tensor
    bias: Tensor | None
    int8_scale: Tensor | None  # of what it multiplies; zero if that is not known yet
    groups: int  # of rows that share a scale

    def shared(self, scales: Tensor) -> Tensor:
        """Each row's own scale, widened to the greatest in its group."""
        rows = scales.view(self.groups, -1)
        return rows.amax(1, keepdim=True).expand_as(rows).flatten().contiguous()

    def scales(self, quantizer: WeightQuantizer) -> Tensor:
        magnitudes, scale = self.weight.detach().abs(), self.int8_scale
        bias = magnitudes.new_zeros(len(magnitudes)) if self.bias is None else self.bias.detach()
        int8_scale = math.inf if scale is None else scale.where(scale > 0, math.inf)
        max_abs, l1_norm = quantizer.max_abs(magnitudes), magnitudes.sum(1)
        return self.shared(quantizer.scales(max_abs, l1_norm, bias, int8_scale, per_channel=True))


def _int8_scale(qparams: Tensor | None) -> Tensor | None:
    """An int16 input's bias is an int64, with room to spare at the scale of an int8 input."""
    return None if qparams is None else qparams[0] * (qparams[2] - qparams[1]) / INT8_STEPS


def scale_groups(spec: FusedOpSpec, weights: Weights) -> dict[str, int]:
    """How many scales each matrix has: in the fused op one a gate, and otherwise one a row."""
    fused = spec.form == "fused"
    groups = len(spec.settings.cell.gates) if fused else len(weights.input)
    found = {"input": groups, "recurrent": groups}
    if weights.projection is not None:
        found["projection"] = 1 if fused else len(weights.projection)
    return found


def matrices(
    spec: FusedOpSpec, weights: Weights, input_qparams: Tensor | None, hidden_qparams: Tensor
) -> dict[str, Matrix]:
    """The input, recurrent and any projection weights."""
    cell = spec.settings.cell
    first, second = (None, None) if cell.layer_norm else weights.biases(cell)
    operands = {
        "input": (first, _int8_scale(input_qparams)),
        "recurrent": (second, _int8_scale(hidden_qparams)),
        "projection": (None, None),
    }
    groups = scale_groups(spec, weights).items()
    return {name: Matrix(getattr(weights, name), *operands[name], n) for name, n in groups}


def matrix_scales(
    spec: FusedOpSpec,
    quantizer: WeightQuantizer,
    weights: Weights,
    input_qparams: Tensor | None,
    hidden_qparams: Tensor,
) -> list[Tensor]:
    """The row scales of each of the `matrices`."""
    each = matrices(spec, weights, input_qparams, hidden_qparams).values()
    return [matrix.scales(quantizer) for matrix in each]
