"""One recurrent layer, lowered to the runtime's operators and run on integers."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from qat.kernels.integer import Rescaling, Rounding, reals_of
from qat.kernels.recurrent import exact
from qat.numerics import tables
from qat.numerics.scales import Quantization
from qat.ops.base import Layer
from qat.ops.constants import NonFiniteConstant
from qat.ops.exact import decode, with_float64
from qat.ops.recurrent.cell import PORTABLE_SUM, Cell, Weights, scale_kinds
from qat.ops.recurrent.layer import checked_weights, lower_recurrent
from qat.ops.recurrent.portable_form import Stepper
from qat.tflite.builder import Builder
from qat.tflite.executor import execute
from qat.tflite.graph import Graph
from qat.tflite.layout import Value
from qat.tflite.ops.activations import INT16_UNIT

# A loop copies its whole output at every turn, so a long sequence is run in pieces.
_MOST_STEPS = 64


def _run_recurrent(
    encoded: str,
    operands: list[Tensor],
    grids: list[Tensor | None],
    parameters: list[Tensor | None],
    inner_grids: list[Tensor],
    active: Tensor | None,
) -> list[Tensor]:
    """The dequantized outputs and final states. An operand with no grid is a constant."""
    layer, results = decode(encoded), _allocate(encoded, operands)
    layer = layer if layer.form == "fused" else layer._replace(form="loop")
    inner = [Quantization.from_grid(grid.tolist()) for grid in inner_grids]
    scales = dict(zip(scale_kinds(layer), inner, strict=True))
    given = [None if grid is None else Quantization.from_grid(grid.tolist()) for grid in grids]
    assert given[0] is not None
    each = [given[0], *inner[: len(operands) - 1]]
    integers_of = functools.partial(_integers, layer.target)
    x, *states = map(integers_of, map(with_float64, operands), given, each)
    if x.numel() == 0:
        return results

    @functools.cache
    def graph_for(steps: int) -> Graph:
        shapes = [(steps, *x.shape[1:]), *(tuple(state.shape) for state in states)]
        return _graph(layer, list(zip(shapes, each, strict=True)), parameters, scales)

    is_plain_gru = _is_plain_gru(layer, Weights(*parameters), inner[0])  # type: ignore[arg-type]

    def run(x: Tensor, states: list[Tensor]) -> list[Tensor]:
        if is_plain_gru:
            return _run_plain_gru(layer, x, each[0], states[0], parameters)
        return execute(graph_for(len(x)), [x, *states])

    y = states[0].new_empty(len(x), *states[0].shape)
    is_whole = layer.form == "fused" or is_plain_gru
    for span in _pieces(len(x), len(x) if is_whole else _MOST_STEPS, active)[
        :: -1 if Cell(*layer.settings).reverse else 1
    ]:
        try:
            y[span], *new = run(x[span], states)
        except NonFiniteConstant:  # a diverged model evaluates to NaN, as it does in float
            return [result.fill_(torch.nan) for result in results]
        if active is not None:
            rows = active[span.start, :, None].bool().to(x.device)
            new = [after.where(rows, before) for after, before in zip(new, states, strict=True)]
        states = new
    values = zip(results, (inner[0], *inner), (y, *states), strict=False)
    return [
        result.copy_(reals_of(integers, q.scale, q.zero_point)) for result, q, integers in values
    ]


def _is_plain_gru(layer: Layer, weights: Weights, hidden: Quantization) -> bool:
    cell = Cell(*layer.settings)
    is_plain = not cell.is_lstm and cell.reset_after and not cell.hard_sigmoid
    if not (is_plain and hidden == INT16_UNIT and exact.serves(weights.recurrent)):
        return False
    # Larger weights need a second step to reach the scale of the sums.
    return all(
        p is None or p.abs().max() < 1000 for p in (weights.recurrent, weights.recurrent_bias)
    )


def _run_plain_gru(
    layer: Layer, x: Tensor, q: Quantization, h: Tensor, parameters: list[Tensor | None]
) -> list[Tensor]:
    """The portable form's input projection, and then one kernel in place of its steps."""
    builder, reverse = Builder(layer.target), Cell(*layer.settings).reverse
    stepper = Stepper(
        builder, layer, checked_weights(builder, parameters), q, {"hidden": INT16_UNIT}
    )
    builder.graph.outputs["sums"] = stepper.project(builder.input("x", (1, *x.shape), q))
    (sums,) = execute(builder.graph, [(x.flip(0) if reverse else x)[None]])
    ((weights, bias),) = stepper.recurrent
    assert weights.data is not None
    scales = torch.tensor(weights.q.scales, dtype=torch.float64, device="cpu")
    real = INT16_UNIT.scale * scales / PORTABLE_SUM.scale
    rescaling = Rescaling.make(Rounding.SHORT, real, bias.data, 0, PORTABLE_SUM.limits, torch.int16)
    functions = [table(PORTABLE_SUM.scale) for table in (tables.int16_logistic, tables.int16_tanh)]
    y = exact.gru(sums[0], h, weights.data.flatten(1), rescaling, functions)
    return [y.flip(0) if reverse else y, y[-1]]


def _integers(
    target: str, real: Tensor, given: Quantization | None, wanted: Quantization
) -> Tensor:
    if given in (None, wanted):
        return wanted.quantize(real)
    builder = Builder(target)
    converted = builder.convert(Value.stored(builder.input("x", tuple(real.shape), given)), wanted)
    builder.graph.outputs["y"] = converted.tensor
    return execute(builder.graph, [given.quantize(real)])[0]


def _pieces(steps: int, most: int, active: Tensor | None) -> list[slice]:
    """Spans of time in each of which the same rows are active."""
    cuts = {*range(0, steps, most), steps}
    if active is not None:
        cuts.update((active.diff(dim=0).any(1).nonzero().flatten() + 1).tolist())
    return list(itertools.starmap(slice, itertools.pairwise(sorted(cuts))))


def _graph(
    layer: Layer,
    inputs: list[tuple[tuple[int, ...], Quantization]],
    parameters: list[Tensor | None],
    scales: dict[str, Quantization],
) -> Graph:
    builder = Builder(layer.target)
    builder.scope = layer.op
    x, *states = (Value.stored(builder.input(str(i), *end)) for i, end in enumerate(inputs))
    results = lower_recurrent(builder, layer, x, states, parameters, scales)
    builder.graph.outputs = {str(i): builder.arrange(value) for i, value in enumerate(results)}
    return builder.graph


def _allocate(encoded: str, operands: list[Tensor], *_: Any) -> list[Tensor]:
    x, *states = operands
    shapes = (len(x), *states[0].shape), *(state.shape for state in states)
    return [x.new_empty(shape, dtype=torch.float32) for shape in shapes]


# An op of its own, so that `torch.compile` calls it as it is and cannot change a bit.
_library = torch.library.Library("qat", "FRAGMENT")
_library.define(
    "run_recurrent(str layer, Tensor[] operands, Tensor?[] grids, Tensor?[] parameters,"
    " Tensor[] inner_grids, Tensor? active) -> Tensor[]"
)
_library.impl("run_recurrent", _run_recurrent, "CompositeExplicitAutograd")
torch.library.register_fake("qat::run_recurrent", _allocate)
run_recurrent = torch.ops.qat.run_recurrent
