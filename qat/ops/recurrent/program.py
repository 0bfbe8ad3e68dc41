"""One recurrent layer on integers, in pieces of any length, for `eval()`."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qat.core.op import Lowering
from qat.core.program import with_float64
from qat.core.widening import SUBDIVISIONS
from qat.kernels.fast_paths import on_gpu
from qat.kernels.integer import Rescaling, Rounding, integers_of, reals_of
from qat.kernels.layer import Layer
from qat.kernels.recurrent import exact
from qat.numerics import tables
from qat.numerics.scales import QuantParams
from qat.ops.float32 import may_use_float32
from qat.ops.recurrent.cell import PORTABLE_SUM, RecurrentSettings, form_at
from qat.ops.recurrent.lowering import checked_weights, lower_recurrent
from qat.ops.recurrent.portable_form import Stepper
from qat.tflite.builder import Builder
from qat.tflite.executor import execute
from qat.tflite.graph import Graph
from qat.tflite.layout import Shape, Value
from qat.tflite.ops import Conv2d, Quantize
from qat.tflite.ops.activations import INT16_UNIT
from qat.tflite.ops.lstm import SequenceLstm, Slot, whole_layer
from qat.tflite.ops.weighted import rescaling_of

# A loop copies its whole output at every turn, so a long sequence is run in pieces.
_MOST_STEPS = 64

Piece = Callable[[Sequence[Tensor]], list[Tensor]]  # from the input and states to the results


class RecurrentProgram:
    """The file runs every sequence at full length. Here, rows that have ended keep their states."""

    def __init__(
        self, job: Lowering[RecurrentSettings], operands: Sequence[QuantParams | None]
    ) -> None:
        form = "fused" if job.spec.form == "fused" else "loop"
        self._job, self._given = job._replace(spec=job.spec._replace(form=form)), operands
        self._weights = checked_weights(self._builder(), job.parameters)
        assert operands[0] is not None
        self._qparams = [operands[0], *job.inner.values()][: len(operands)]
        self.output = self._qparams[1]
        self._has_gru_kernel = self._is_plain_gru() and exact.serves(job.parameters[1])  # type: ignore[arg-type]
        self._pieces: dict[int, Piece] = {}  # by length
        self._whole = self._as_whole_layer()

    def integers(
        self, operands: Sequence[Tensor], are_finite: Sequence[bool] = ()
    ) -> list[Tensor] | None:
        # The CPU's kernel looks through the input as it quantizes it. A GPU is asked once for all.
        is_left = self._whole is not None and operands[0].is_cpu
        each = list(itertools.zip_longest(operands, are_finite))[is_left:]
        unknown = [x for x, known in each if not known]
        if unknown and not torch.stack([x.isfinite().all() for x in unknown]).all():
            return None
        operands = list(map(with_float64, operands))
        if self._whole is None:
            return list(map(self._quantize, operands, self._given, self._qparams))
        x, *states = operands
        if (first := self._whole.projection.input_of(x, is_finite=not is_left)) is None:
            return None
        return [first, *map(self._initial, states, self._given[1:], self._qparams[1:])]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        (x, *states), (cell, active) = inputs, self._job.settings
        if self._whole is not None:
            sums = self._whole.projection(x)
            y, *states = self._whole.steps.reals(sums.flip(0) if cell.reverse else sums, *states)
            return [y.flip(0) if cell.reverse else y, *states]
        y = states[0].new_empty(len(x), *states[0].shape)
        is_whole = (
            form_at(self._job.spec, self._job.inner, len(x)) == "fused" or self._has_gru_kernel
        )
        spans = _spans(len(x), len(x) if is_whole else _MOST_STEPS, active)
        for span in reversed(spans) if cell.reverse else spans:
            piece = [x[span], *states]
            y[span], *new = self._lowered_for([tuple(each.shape) for each in piece])(piece)
            if active is not None:
                rows = active[span.start, :, None].bool().to(x.device)
                new = [after.where(rows, before) for after, before in zip(new, states, strict=True)]
            states = new
        results = zip((y, *states), (self.output, *self._qparams[1:]), strict=True)
        return [reals_of(integers, q.scale, q.zero_point) for integers, q in results]

    def _builder(self) -> Builder:
        builder = Builder(self._job.spec.target)
        builder.scope, builder.allows_float = self._job.spec.op.name, self._job.spec.allows_float
        return builder

    def _quantize(self, real: Tensor, given: QuantParams | None, wanted: QuantParams) -> Tensor:
        if given is None or given == wanted:
            integers = integers_of(real, wanted, is_finite=True)
            assert integers is not None
            return integers
        builder = self._builder()
        source = builder.input("x", tuple(real.shape), given)
        builder.graph.outputs["y"] = builder.requantize(source, wanted)
        return execute(builder.graph, [given.quantize(real)])[0]

    def _initial(self, real: Tensor, given: QuantParams | None, wanted: QuantParams) -> Tensor:
        """A GPU's kernel quantizes a state itself."""
        is_taken = on_gpu(real) and real.dtype == torch.float32 and given in (None, wanted)
        return real if is_taken else self._quantize(real, given, wanted)

    def _as_whole_layer(self) -> exact.WholeLayer | None:
        """Two kernels from float to float, if the cell is plain and every row runs to the end."""
        job, recurrent = self._job, self._job.parameters[1]
        assert recurrent is not None
        if job.settings.active is not None or not exact.serves(recurrent):
            return None
        width = self._weights.input.shape[1]
        if self._has_gru_kernel:
            graph, steps = self._gru_parts((1, 1, width))
            projection = _as_layer(graph, recurrent.device)
            return None if projection is None else exact.WholeLayer(projection, steps)
        if form_at(job.spec, job.inner, 1) != "fused" or job.settings.cell.projects:
            return None
        graph = self._graph([(1, 1, width), *[(1, recurrent.shape[1])] * 2])
        (node,) = (node for node in graph.nodes if isinstance(node.operator, SequenceLstm))
        ends = node.by_slot(node.inputs)
        keeps_qparams = [ends[slot].q for slot in (Slot.X, Slot.HIDDEN, Slot.CELL)] == self._qparams
        return whole_layer(node, recurrent.device) if keeps_qparams else None

    def _lowered_for(self, shapes: list[Shape]) -> Piece:
        if (steps := shapes[0][0]) not in self._pieces:
            lower = self._lower_for_gru_kernel if self._has_gru_kernel else self._lower
            self._pieces = {steps: lower(shapes)}  # each holds a copy of the weights
        return self._pieces[steps]

    def _lower(self, shapes: list[Shape]) -> Piece:
        return functools.partial(execute, self._graph(shapes))

    def _graph(self, shapes: list[Shape]) -> Graph:
        builder = self._builder()
        ends = enumerate(zip(shapes, self._qparams, strict=True))
        operands = [Value.stored(builder.input(str(i), *end)) for i, end in ends]
        results = lower_recurrent(builder, self._job._replace(operands=operands))
        builder.graph.outputs = {str(i): builder.arrange(value) for i, value in enumerate(results)}
        return builder.graph

    def _is_plain_gru(self) -> bool:
        cell, weights = self._job.settings.cell, self._weights
        is_plain = cell.kind == "gru" and cell.reset_after and not cell.hard_sigmoid
        is_plain = is_plain and not may_use_float32(self._builder())
        # Larger weights need a second rescaling to reach the scale of the sums.
        return (is_plain and self.output == INT16_UNIT) and all(
            p is None or p.abs().max() < 1000 for p in (weights.recurrent, weights.recurrent_bias)
        )

    def _gru_parts(self, shape: Shape) -> tuple[Graph, exact.Gru]:
        """The portable form's input projection, and then one kernel in place of its steps."""
        builder = self._builder()
        stepper = Stepper(builder, self._job, self._weights, self._qparams[0])
        source = builder.input("x", (1, *shape), self._qparams[0])
        builder.graph.outputs["sums"] = stepper.project(source)
        ((weights, bias),) = stepper.recurrent
        assert weights.data is not None
        matrix = weights.data.flatten(1).to(self._job.parameters[1].device)  # type: ignore[union-attr]
        scales = torch.tensor(weights.q.scales, dtype=torch.float64, device="cpu")
        real, limits = INT16_UNIT.scale * scales / PORTABLE_SUM.scale, PORTABLE_SUM.limits
        rescaling = Rescaling.make(Rounding.SHORT, real, bias.data, 0, limits, torch.int16)
        functions = [
            make(PORTABLE_SUM.scale) for make in (tables.int16_logistic, tables.int16_tanh)
        ]
        return builder.graph, exact.Gru(matrix, rescaling, functions)

    def _lower_for_gru_kernel(self, shapes: list[Shape]) -> Piece:
        (graph, steps), reverse = self._gru_parts(shapes[0]), self._job.settings.cell.reverse

        def run(inputs: Sequence[Tensor]) -> list[Tensor]:
            x, h = inputs
            (sums,) = execute(graph, [(x.flip(0) if reverse else x)[None]])
            y = steps(sums[0], h)
            return [y.flip(0) if reverse else y, y[-1]]

        return run


def _as_layer(graph: Graph, device: torch.device) -> Layer | None:
    """An int16 1x1 convolution, with the QUANTIZE before it if that only multiplies the levels."""
    *before, node = graph.nodes
    if not isinstance(node.operator, Conv2d) or len(before) > 1:
        return None
    weights, bias = (x.data for x in node.inputs[1:])
    assert weights is not None
    rescaling, source = rescaling_of(node.operator, node, bias), graph.inputs["x"].q
    for first in before:
        if not (isinstance(first.operator, Quantize) and source.bits == 8):
            return None
        raw = torch.arange(-128, 128, dtype=torch.int8, device="cpu")
        multiplies = first.run(raw)[0].int().equal((raw.int() - source.zero_point) * SUBDIVISIONS)
        if not (multiplies and rescaling.rounding is Rounding.SHORT):
            return None
    gain = SUBDIVISIONS if before else 1
    return Layer(weights.flatten(1).to(device), source, rescaling, gain=gain)


def _spans(steps: int, most: int, active: Tensor | None) -> list[slice]:
    """Spans of time in each of which the same rows are active."""
    cuts = {*range(0, steps, most), steps}
    if active is not None:
        cuts.update((active.diff(dim=0).any(1).nonzero().flatten() + 1).tolist())
    return list(itertools.starmap(slice, itertools.pairwise(sorted(cuts))))
