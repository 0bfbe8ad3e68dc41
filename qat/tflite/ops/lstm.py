"""UNIDIRECTIONAL_SEQUENCE_LSTM with int8 input and weights and an int16 cell."""

import itertools
import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
import torch.nn.functional as F

from qat.kernels.integer import Rescaling, Rounding
from qat.kernels.layer import Layer
from qat.kernels.recurrent import exact
from qat.numerics import functions, tables
from qat.numerics.fixed_point import (
    apply_multiplier,
    rescale,
    saturate,
    shift_right,
    split_number,
)
from qat.numerics.scales import CELL_FRACTION_BITS
from qat.tflite.graph import Node, Operator, Tensor

INPUT, FORGET, CANDIDATE, OUTPUT = range(4)
GATE_SCALE = 2.0**-12  # of what the sigmoid and tanh take
_TANH = 4


class Slot(IntEnum):
    """Positions among the operator's inputs. A group has one for each gate, in gate order."""

    X = 0
    INPUT_WEIGHTS = 1
    RECURRENT_WEIGHTS = 5
    PEEPHOLES = 9
    BIASES = 12
    PROJECTION = 16
    PROJECTION_BIAS = 17
    HIDDEN = 18
    CELL = 19
    NORM_WEIGHTS = 20


LSTM_FEATURES = "peepholes", "cifg", "layer_norm", "a projection"
CARRIED_STATE = "a state that is given or returned"  # a feature of its use, not of the node
PEEPHOLE_SLOTS = {INPUT: Slot.PEEPHOLES, FORGET: Slot.PEEPHOLES + 1, OUTPUT: Slot.PEEPHOLES + 2}


@dataclass(frozen=True, kw_only=True)
class SequenceLstm(Operator):
    """It reads its states from two variable tensors, and leaves the final ones there.

    The node's intermediates quantize each gate before its layer norm, and the output before its
    projection.
    """

    code = "UNIDIRECTIONAL_SEQUENCE_LSTM"
    uses_multiplier_type = True
    options_table = "UnidirectionalSequenceLSTMOptions"
    int8_version = 1
    slot_count = 24

    cell_clip: float = 0.0
    proj_clip: float = 0.0
    time_major: bool = False
    fused_activation_function: int = _TANH  # LiteRT ignores it; TensorFlow Lite Micro does not

    def results(self, node: Node) -> list[Tensor]:
        return [node.output, *(tensor for tensor in node.inputs if tensor.is_variable)]

    def operations(self, node: Node) -> int:
        rows = node.output.size // node.output.shape[-1]
        cells = node.by_slot(node.inputs)[Slot.CELL].shape[-1]
        return rows * (sum(t.size for t in node.inputs[1:] if not t.is_variable) + 5 * 64 * cells)

    def check(self, node: Node) -> None:
        tensors = node.by_slot(node.inputs)
        hidden, cell = tensors[Slot.HIDDEN], tensors[Slot.CELL]
        node.require(
            -math.log2(cell.q.scale) in CELL_FRACTION_BITS, "a cell scale of 2**-9 to 2**-15"
        )
        node.require(all(len(t.q.scales) == 1 for t in node.inputs), "one scale for each tensor")
        shared = [node.output, *([] if Slot.PROJECTION in tensors else node.intermediates[4:])]
        node.require(all(t.q == hidden.q for t in shared), "one scale for output and state")
        node.require(not (self.proj_clip and hidden.q.zero_point), "a zero point of 0 to clip")
        if PEEPHOLE_SLOTS[OUTPUT] in tensors:
            node.require(hidden.shape == cell.shape, "as many outputs as cells with peepholes")

    def features(self, node: Node) -> tuple[str, ...]:
        slots = node.by_slot(node.inputs)
        uses = (
            PEEPHOLE_SLOTS[OUTPUT] in slots,
            Slot.INPUT_WEIGHTS + INPUT not in slots,
            Slot.NORM_WEIGHTS + FORGET in slots,
            Slot.PROJECTION in slots,
        )
        return tuple(itertools.compress(LSTM_FEATURES, uses))

    def run_all(self, node: Node, *values: torch.Tensor) -> list[torch.Tensor]:
        return LstmCell.run(node, *values)


class LstmCell:
    """The reference kernel's arithmetic."""

    rounds_products_twice = False  # what `shifted` does, for the kernel of a whole sequence

    def __init__(self, node: Node, values: tuple[torch.Tensor, ...]) -> None:
        assert isinstance(node.operator, SequenceLstm)
        self.options, self.real = node.operator, node.target.multiplier_type
        self.saturates_recurrent_product = node.target.saturates_recurrent_product
        self.q = {slot: tensor.q for slot, tensor in node.by_slot(node.inputs).items()}
        self.data = {slot: value.double() for slot, value in node.by_slot(values).items()}
        self.gates = [gate for gate in range(4) if Slot.INPUT_WEIGHTS + gate in self.q]
        self.normalizes = Slot.NORM_WEIGHTS + FORGET in self.q
        self.sum_scales = {
            gate: node.intermediates[gate].q.scale if self.normalizes else GATE_SCALE
            for gate in self.gates
        }
        self.projects = Slot.PROJECTION in self.q
        self.unprojected = node.intermediates[4].q if self.projects else self.q[Slot.HIDDEN]
        self.cell_bits = round(-math.log2(self.q[Slot.CELL].scale))

    @classmethod
    def run(cls, node: Node, *values: torch.Tensor) -> list[torch.Tensor]:
        """The outputs, the last hidden state and the last cell."""
        assert isinstance(node.operator, SequenceLstm)
        given, is_time_major = node.by_slot(values), node.operator.time_major
        x = values[0] if is_time_major else values[0].transpose(0, 1)
        h, c = (given[slot].reshape(x.shape[1], -1) for slot in (Slot.HIDDEN, Slot.CELL))
        if node.operator.features(node) or not exact.serves(h):
            y, c = cls(node, values).run_step_by_step(x, h, c)
        else:
            node.memo = node.memo or cls(node, values).in_one_kernel()
            y, c = node.memo.steps(node.memo.projection(x), h, c)
        return [y if is_time_major else y.transpose(0, 1), y[-1], c]

    def run_step_by_step(
        self, x: torch.Tensor, h: torch.Tensor, c: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        projected = {gate: self.project_input(gate, x) for gate in self.gates}
        h, c, outputs = h.long(), c.long(), []
        for time in range(len(x)):
            h, c = self.step({gate: sums[time] for gate, sums in projected.items()}, h, c)
            outputs.append(h)
        return torch.stack(outputs).to(torch.int8), c.short()

    def _ratio(self, first: float, second: float, divisor: float) -> float:
        return float(self.real(first) * self.real(second) / self.real(divisor))

    def _dense(
        self, x: torch.Tensor, scale: float, weights: int, bias: int | None, result_scale: float
    ) -> torch.Tensor:
        offsets = None if bias is None else self.data.get(bias)
        sums = F.linear(x.double(), self.data[weights], offsets)
        return rescale(sums, self._ratio(self.q[weights].scale, scale, result_scale))

    def in_one_kernel(self) -> exact.WholeLayer:
        """Every step of a cell with four gates and nothing more, in one kernel."""
        source, hidden, size = (
            self.q[Slot.X],
            self.q[Slot.HIDDEN],
            len(self.data[Slot.INPUT_WEIGHTS]),
        )
        product_bits = 16 if self.saturates_recurrent_product else 18

        def joined(first: int) -> torch.Tensor:
            return torch.cat([self.data[first + gate] for gate in range(4)])

        def rescaling(first: int, scale: float, bias: torch.Tensor | None, bits: int) -> Rescaling:
            ratios = [self._ratio(self.q[first + g].scale, scale, GATE_SCALE) for g in range(4)]
            real = torch.tensor(ratios, dtype=torch.float64, device="cpu").repeat_interleave(size)
            limits = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
            return Rescaling.make(Rounding.TWICE, real, bias, 0, limits, torch.int16)

        rescale_input = rescaling(Slot.INPUT_WEIGHTS, source.scale, joined(Slot.BIASES), 16)
        ratio = self._ratio(2.0**-15, 2.0**-15, hidden.scale)
        real = torch.full([size], ratio, dtype=torch.float64, device="cpu")
        rescalings = (
            rescaling(Slot.RECURRENT_WEIGHTS, hidden.scale, None, product_bits),
            Rescaling.make(
                Rounding.TWICE, real, None, hidden.zero_point, hidden.limits, torch.int8
            ),
        )
        steps = exact.Lstm(
            joined(Slot.RECURRENT_WEIGHTS),
            rescalings,
            (self.logistic_table(), self.tanh_table(12), self.tanh_table(self.cell_bits)),
            hidden.scale,
            _clip_level(self.options.cell_clip, self.q[Slot.CELL].scale, 32767),
            self.cell_bits,
            self.rounds_products_twice,
        )
        projection = Layer(joined(Slot.INPUT_WEIGHTS).to(torch.int8), source, rescale_input)
        return exact.WholeLayer(projection, steps)

    def project_input(self, gate: int, x: torch.Tensor) -> torch.Tensor:
        q, bias = self.q[Slot.X], None if self.normalizes else Slot.BIASES + gate
        weights, scale = Slot.INPUT_WEIGHTS + gate, self.sum_scales[gate]
        return saturate(self._dense(x.long() - q.zero_point, q.scale, weights, bias, scale), 16)

    def _project_state(self, gate: int, h: torch.Tensor) -> torch.Tensor:
        q, weights = self.q[Slot.HIDDEN], Slot.RECURRENT_WEIGHTS + gate
        product = self._dense(h - q.zero_point, q.scale, weights, None, self.sum_scales[gate])
        return saturate(product, 16) if self.saturates_recurrent_product else product

    def _gate(self, gate: int, x: torch.Tensor, h: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
        total = saturate(x + self._project_state(gate, h), 16)
        if (slot := PEEPHOLE_SLOTS.get(gate, -1)) in self.q:
            ratio = self._ratio(self.q[slot].scale, 2.0**-self.cell_bits, self.sum_scales[gate])
            total = saturate(total + rescale(self.data[slot].long() * c, ratio), 16)
        if self.normalizes:
            total = self._normalize(gate, total)
        return tables.look_up(
            self.tanh_table(12) if gate == CANDIDATE else self.logistic_table(), total
        )

    def _normalize(self, gate: int, x: torch.Tensor) -> torch.Tensor:
        """The mean has 10 fraction bits, and the variance 20 before it is truncated."""
        count, scale = x.shape[1], self.q[Slot.NORM_WEIGHTS + gate].scale
        mean = _divide(1024 * x.sum(1, keepdim=True), count)
        variance = _divide(x.square().sum(1, keepdim=True) * (2**20 // count) - mean**2, 2**20)
        guard = max(1, int(np.float32(10000) * np.float32(scale)))
        inverse = functions.inverse_square_root(variance.where(variance >= 1, guard))
        weights, bias = (self.data[slot + gate].long() for slot in (Slot.NORM_WEIGHTS, Slot.BIASES))
        affine = (apply_multiplier(1024 * x - mean, *inverse) * weights + bias).int().long()
        mantissa, exponent = split_number(scale)
        return saturate(apply_multiplier(shift_right(affine, 10), mantissa, exponent + 12), 16)

    def logistic_table(self) -> torch.Tensor:
        return tables.series_table(functions.logistic, 3)

    def tanh_table(self, fraction_bits: int) -> torch.Tensor:
        return tables.series_table(functions.tanh, 15 - fraction_bits)

    def shifted(self, product: torch.Tensor, bits: int) -> torch.Tensor:
        return shift_right(product, bits).short().long()

    def step(
        self, x: dict[int, torch.Tensor], h: torch.Tensor, c: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        forget, candidate = (self._gate(gate, x[gate], h, c) for gate in (FORGET, CANDIDATE))
        admit = self._gate(INPUT, x[INPUT], h, c) if INPUT in x else 32767 - forget
        c = self.shifted(forget * c, 15) + self.shifted(admit * candidate, 30 - self.cell_bits)
        c = saturate(c, 16)
        if limit := _clip_level(self.options.cell_clip, self.q[Slot.CELL].scale, 32767):
            c = c.clamp(-limit, limit)

        product = self._gate(OUTPUT, x[OUTPUT], h, c) * tables.look_up(
            self.tanh_table(self.cell_bits), c
        )
        inner, hidden = self.unprojected, self.q[Slot.HIDDEN]
        levels = rescale(product, self._ratio(2.0**-15, 2.0**-15, inner.scale))
        if not self.projects:
            return saturate(levels + hidden.zero_point, 8), c
        # Here the kernel subtracts the zero point, and the projection adds it back.
        levels = saturate(levels - inner.zero_point, 8) + inner.zero_point
        h = self._dense(levels, inner.scale, Slot.PROJECTION, Slot.PROJECTION_BIAS, hidden.scale)
        h = saturate(h + hidden.zero_point, 8)
        limit = _clip_level(self.options.proj_clip, hidden.scale, 127)
        return h.clamp(-limit, limit) if limit else h, c


def whole_layer(node: Node, device: torch.device) -> exact.WholeLayer | None:
    """The kernels for a node with four gates and nothing more, in its target's arithmetic."""
    run = node.target.kernels.get(SequenceLstm.code, LstmCell.run)
    cell = getattr(run, "__self__", None)  # the class whose method that is
    if cell is None or node.operator.features(node):
        return None
    unused = torch.empty(0, device=device)
    values = tuple(unused if x.data is None else x.data.to(device) for x in node.inputs)
    return cell(node, values).in_one_kernel()


def _divide(x: torch.Tensor, divisor: int) -> torch.Tensor:
    return x.div(divisor, rounding_mode="trunc")


def _clip_level(clip: float, scale: float, greatest: int) -> int:
    return int(min(float(np.float32(clip) / np.float32(scale)), greatest)) if clip > 0 else 0
