"""One recurrent layer, lowered to the runtime's operators and run on integers."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from qat.numerics.scales import Quantization
from qat.ops.base import Layer
from qat.ops.constants import NonFiniteConstant
from qat.ops.exact import decode, with_float64
from qat.ops.recurrent.cell import Cell, scale_kinds
from qat.ops.recurrent.layer import lower_recurrent
from qat.tflite.builder import Builder
from qat.tflite.executor import execute
from qat.tflite.graph import Graph
from qat.tflite.layout import Value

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
    x, *states = map(_integers, map(with_float64, operands), given, each)
    if x.numel() == 0:
        return results

    @functools.cache
    def graph_for(steps: int) -> Graph:
        shapes = [(steps, *x.shape[1:]), *(tuple(state.shape) for state in states)]
        return _graph(layer, list(zip(shapes, each, strict=True)), parameters, scales)

    y = states[0].new_empty(len(x), *states[0].shape)
    for span in _pieces(len(x), active)[:: -1 if Cell(*layer.settings).reverse else 1]:
        try:
            y[span], *new = execute(graph_for(span.stop - span.start), [x[span], *states])
        except NonFiniteConstant:  # a diverged model evaluates to NaN, as it does in float
            return [result.fill_(torch.nan) for result in results]
        if active is not None:
            rows = active[span.start, :, None].bool().to(x.device)
            new = [after.where(rows, before) for after, before in zip(new, states, strict=True)]
        states = new
    values = zip(results, (inner[0], *inner), (y, *states), strict=False)
    return [result.copy_(q.dequantize(integers)) for result, q, integers in values]


def _integers(real: Tensor, given: Quantization | None, wanted: Quantization) -> Tensor:
    if given in (None, wanted):
        return wanted.quantize(real)
    builder = Builder()
    converted = builder.convert(Value.stored(builder.input("x", tuple(real.shape), given)), wanted)
    builder.graph.outputs["y"] = converted.tensor
    return execute(builder.graph, [given.quantize(real)])[0]


def _pieces(steps: int, active: Tensor | None) -> list[slice]:
    """Spans of time in each of which the same rows are active."""
    cuts = {*range(0, steps, _MOST_STEPS), steps}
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
