"""A recurrent layer from int16 ops that every runtime has, unrolled or as a WHILE.

Tensors are [1, time, batch, channels]. Products are 1x1 convolutions, since FULLY_CONNECTED rounds
differently from one runtime to the next.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from qat.core.op import Lowering
from qat.core.widening import subdivided
from qat.numerics.fixed_point import round_away
from qat.numerics.scales import QScheme, QuantParams
from qat.ops.float32 import float32_product, takes_float32_product
from qat.ops.recurrent.cell import PORTABLE_SUM, RecurrentSettings, Weights, form_at, matrix_scales
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Operator
from qat.tflite.layout import Value
from qat.tflite.loops.loop import Loop
from qat.tflite.ops.activations import INT16_UNIT

States = list[graph.Tensor]
_SPARE_BITS = 5  # of what a matrix multiplies, which is then still eight times as fine as int8


def lower_portable(
    builder: Builder,
    job: Lowering[RecurrentSettings],
    x: Value,
    states: Sequence[Value],
    weights: Weights,
) -> list[Value]:
    source = builder.arrange(x.reshaped((1, *x.shape)))
    first = [builder.arrange(state.reshaped((1, 1, *state.shape))) for state in states]
    stepper = Stepper(builder, job, weights, source.quantization)
    steps = x.shape[0]
    run = _loop if form_at(job.spec, job.inner, steps, x.shape[1]) == "loop" else _unroll
    y, *finals = run(builder, stepper, source, first)
    shapes = (steps, *states[0].shape), *(state.shape for state in states)
    return [Value.stored(t).reshaped(shape) for t, shape in zip((y, *finals), shapes, strict=True)]


def _unroll(builder: Builder, stepper: "Stepper", x: graph.Tensor, states: States) -> States:
    direction, outputs = -1 if stepper.cell.reverse else 1, []
    for sums in builder.split(stepper.project(x), 1, x.shape[1])[::direction]:
        states = stepper.step(sums, states)
        outputs.append(states[0])
    return [builder.concatenate(outputs[::direction], 1), *states]


def _loop(builder: Builder, stepper: "Stepper", x: graph.Tensor, states: States) -> States:
    """Runtimes copy what a loop carries at every turn, so it carries the input, not its sums."""
    steps, reverse, shape = x.shape[1], stepper.cell.reverse, (1, 1, *x.shape[2:])
    loop = Loop(builder, steps)
    body = stepper.builder = loop.body
    position = loop.counter((0, (steps - 1) * reverse, 0, 0), (0, -1 if reverse else 1, 0, 0))
    inputs = [loop.carry(x), position, body.indices("size", shape)]
    frame = body.emit(ops.Slice(), inputs, shape, x.quantization, helper=True)
    carried = [loop.carry(state) for state in states]
    new = stepper.step(stepper.project(frame), carried)
    for state, value in zip(carried, new, strict=True):
        loop.update(state, value)
    y = loop.collect(new[0], 1, reverse)
    results = loop.finish()
    return [results[each] for each in (y, *carried)]


class Stepper:
    """Emits steps into `builder`. If the input has no qparams, they are in float."""

    def __init__(
        self,
        builder: Builder,
        job: Lowering[RecurrentSettings],
        weights: Weights,
        x: QuantParams | None,
    ) -> None:
        self.builder, self.cell = builder, job.settings.cell
        self.sum, self.unit = x and PORTABLE_SUM, x and INT16_UNIT
        self.weight_quantizer = job.weight_quantizer
        state = job.inner.get("hidden")  # int8 in place of the fused op
        self.hidden = hidden = state and subdivided(state)
        if self.cell.nonlinearity == "relu":
            self.sum = hidden
        self.x = x and subdivided(x)
        scales: Sequence[Tensor | None] = [None] * 3
        if x and state:
            qparams = (weights.input.new_tensor(q.row) for q in (x, state))
            scales = matrix_scales(job.spec, self.weight_quantizer, weights, *qparams)

        first, second = weights.biases(self.cell)
        self.input = self._matrix("ih", weights.input, first, scales[0], self.x)
        size = len(first) // len(self.cell.gates)
        cuts = [slice(None)] if self.cell.reset_after else [slice(2 * size), slice(2 * size, None)]
        self.recurrent = [
            self._matrix(
                "hh",
                weights.recurrent[rows],
                second[rows],
                None if scales[1] is None else scales[1][rows],
                hidden,
            )
            for rows in cuts
        ]
        if (projection := weights.projection) is not None:
            zeros = projection.new_zeros(len(projection))
            self.projection = self._matrix("hr", projection, zeros, scales[2], self.unit)
        parts = () if weights.peepholes is None else weights.peepholes.split(size)
        gates = [gate for gate in self.cell.gates if gate != 2]
        self.peepholes = {
            g: self._vector("weight_ch", p) for g, p in zip(gates, parts, strict=False)
        }
        self.one, self.half, self.sixth = (
            builder.scalar("number", n, self.unit) for n in (1, 0.5, 1 / 6)
        )

    def _matrix(
        self, name: str, weight: Tensor, bias: Tensor, scales: Tensor | None, x: QuantParams | None
    ) -> list[graph.Tensor]:
        data, quantizer = (weight.float(), bias.float()), self.weight_quantizer
        each: Sequence[QuantParams | None] = None, None
        if scales is not None and x:
            scales = scales.float().double()
            data = (
                quantizer.integers(weight, scales).to(torch.int8),
                round_away(bias / (scales * x.scale)).long(),
            )
            each = [QuantParams(tuple(own.tolist())) for own in (scales, scales * x.scale)]
        scope = self.builder.scope
        return [
            self.builder.weights(
                f"{scope}.weight_{name}", data[0][:, None, None], each[0], quantizer.bits
            ),
            self.builder.constant(f"{scope}.bias_{name}", data[1], each[1]),
        ]

    def _vector(self, name: str, real: Tensor) -> graph.Tensor:
        q = self.unit and QuantParams.from_row(
            QScheme.INT16.qparams(*real.float().aminmax()).tolist()
        )
        return self.builder.constant(
            f"{self.builder.scope}.{name}", q.quantize(real) if q else real.float(), q
        )

    def _emit(
        self, operator: Operator, q: QuantParams | None, *inputs: graph.Tensor
    ) -> graph.Tensor:
        shape = max((tensor.shape for tensor in inputs), key=len)
        return self.builder.emit(operator, inputs, shape, q, helper=True)

    def _times(
        self, x: graph.Tensor, matrix: list[graph.Tensor], q: QuantParams | None
    ) -> graph.Tensor:
        if q and takes_float32_product(self.builder, x, matrix[0]):
            return float32_product(self.builder, [x, *matrix], q, spare_bits=_SPARE_BITS)
        shape = (*x.shape[:3], matrix[0].shape[0])
        # The kernel bounds its multiplier, and QUANTIZE makes up the rest.
        wide = q and q.widened_to(max(matrix[1].q.scales) / 127)
        sums = self.builder.emit(ops.Conv2d(), [x, *matrix], shape, wide, helper=True)
        return self.builder.requantize(sums, q)

    def _clip(self, x: graph.Tensor, clip: float) -> graph.Tensor:
        return self.builder.clamp(x, (-clip, clip)) if clip else x

    def _gate(self, *terms: graph.Tensor) -> graph.Tensor:
        total = self._emit(ops.Add(), self.sum, *terms) if len(terms) > 1 else terms[0]
        if not self.cell.hard_sigmoid:
            return self._emit(ops.Logistic(), self.unit, total)
        slope = self._emit(ops.Mul(), self.unit, total, self.sixth)
        return self.builder.clamp(
            self._emit(ops.Add(), self.unit, slope, self.half), (0, math.inf if self.unit else 1)
        )

    def project(self, x: graph.Tensor) -> graph.Tensor:
        return self._times(self.builder.requantize(x, self.x), self.input, self.sum)

    def step(self, sums: graph.Tensor, states: States) -> States:
        if self.cell.is_lstm:
            (h, c), convert = states, self.builder.requantize
            new, c = self._lstm(sums, convert(h, self.hidden), c)
            return [convert(new, h.quantization), c]
        return [(self._rnn if self.cell.nonlinearity else self._gru)(sums, *states)]

    def _rnn(self, sums: graph.Tensor, h: graph.Tensor) -> graph.Tensor:
        total = self._emit(ops.Add(), self.sum, sums, self._times(h, self.recurrent[0], self.sum))
        if self.cell.nonlinearity == "relu":
            return self.builder.clamp(total, (0, math.inf))
        return self.builder.requantize(self._emit(ops.Tanh(), self.unit, total), self.hidden)

    def _lstm(self, sums: graph.Tensor, h: graph.Tensor, c: graph.Tensor) -> States:
        emit, cell, q = self._emit, self.cell, c.quantization
        total = emit(ops.Add(), self.sum, sums, self._times(h, self.recurrent[0], self.sum))
        parts = dict(zip(cell.gates, self.builder.split(total, 3, len(cell.gates)), strict=True))

        def gate(index: int, c: graph.Tensor) -> graph.Tensor:
            peeps = [emit(ops.Mul(), self.sum, c, self.peepholes[index])] if self.peepholes else []
            return self._gate(parts[index], *peeps)

        forget, candidate = gate(1, c), emit(ops.Tanh(), self.unit, parts[2])
        admit = emit(ops.Sub(), self.unit, self.one, forget) if cell.cifg else gate(0, c)
        c = emit(ops.Add(), q, emit(ops.Mul(), q, forget, c), emit(ops.Mul(), q, admit, candidate))
        c = self._clip(c, cell.cell_clip)
        factors = gate(3, c), emit(ops.Tanh(), self.unit, c)
        if not cell.projects:
            return [emit(ops.Mul(), self.hidden, *factors), c]
        h = self._times(emit(ops.Mul(), self.unit, *factors), self.projection, self.hidden)
        return [self._clip(h, cell.proj_clip), c]

    def _gru(self, sums: graph.Tensor, h: graph.Tensor) -> graph.Tensor:
        emit, after = self._emit, self.cell.reset_after
        x = self.builder.split(sums, 3, 3)
        u = self.builder.split(self._times(h, self.recurrent[0], self.sum), 3, 2 + after)
        reset, update = self._gate(x[0], u[0]), self._gate(x[1], u[1])
        if after:
            term = emit(ops.Mul(), self.sum, reset, u[2])
        else:
            term = self._times(emit(ops.Mul(), self.hidden, reset, h), self.recurrent[1], self.sum)
        new = emit(ops.Tanh(), self.unit, emit(ops.Add(), self.sum, x[2], term))
        admitted = emit(ops.Sub(), self.unit, new, emit(ops.Mul(), self.unit, update, new))
        return emit(ops.Add(), self.hidden, admitted, emit(ops.Mul(), self.hidden, update, h))
