"""One layer, lowered to the runtime's operators and run on integers."""

import json
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from qat.kernels.integer import integers_of, look_up, reals_of
from qat.numerics.scales import Quantization
from qat.ops.base import OPS, Layer, Lowering
from qat.ops.constants import NonFiniteConstant, lower_constant
from qat.tflite.builder import Builder
from qat.tflite.executor import execute
from qat.tflite.layout import Value

Grid = Sequence[float]


def lower_layer(
    builder: Builder,
    layer: Layer,
    operands: Sequence[Value | Tensor],
    parameters: Sequence[Tensor | None],
    output: Quantization | None,
    extra: Any = None,
    inner: Sequence[Quantization] = (),
) -> Value:
    """Append a layer. Operands that are PyTorch tensors become constants."""
    values = [
        x
        if isinstance(x, Value)
        else lower_constant(builder, OPS[layer.op].constant_operand(i, x), layer)
        for i, x in enumerate(operands)
    ]
    parameters = [None if p is None else with_float64(p) for p in parameters]
    if layer.quantized:
        return OPS[layer.op].lower(
            builder, Lowering(layer, values, parameters, output, extra, inner)
        )
    values = [builder.convert(value, None) for value in values]
    result = OPS[layer.op].lower(builder, Lowering(layer, values, parameters, None, extra))
    return builder.convert(result, output)


def with_float64(x: Tensor) -> Tensor:
    """`x` on a device that has float64 and int64 arithmetic."""
    return x if x.device.type in ("cpu", "cuda") else x.cpu()


def encode(layer: Layer) -> str:
    return json.dumps(layer)


def decode(encoded: str) -> Layer:
    op, settings, bounds, *rest = json.loads(encoded)
    return Layer(op, tuple(settings), (bounds[0], bounds[1]), *rest)


class Program:
    """A layer as a graph of its own, for operands of given shapes and quantizations.

    An operand with no grid is a constant. The others lie on their grids, so their integers can be
    recovered exactly.
    """

    def __init__(
        self,
        layer: Layer,
        operands: Sequence[Tensor],
        grids: Sequence[Grid | None],
        parameters: Sequence[Tensor | None],
        output: Grid,
        inner: Sequence[Grid],
        extra: Tensor | None,
        tabulates: bool = False,
    ) -> None:
        op, builder = OPS[layer.op], Builder(layer.target)
        builder.scope, self.takes_integers = layer.op, op.takes_integers
        self.sources = [None if grid is None else Quantization.from_grid(grid) for grid in grids]
        # Every input, or pair of inputs, is computed once, if they are fewer than the elements.
        tabulates = (
            tabulates
            and op.is_elementwise
            and all(q is not None and q.bits == 8 for q in self.sources)
            and all(x.shape == operands[0].shape for x in operands)
            and operands[0].numel() >= 256 ** len(operands)
        )
        values: list[Value | Tensor] = []
        for x, q in zip(operands, self.sources, strict=True):
            if q is None and not op.takes_integers:
                values.append(with_float64(x))
            else:
                shape = (256 ** len(operands),) if tabulates else tuple(x.shape)
                values.append(Value.stored(builder.input(str(len(values)), shape, q, "int32")))
        wanted, *parts = map(Quantization.from_grid, (output, *inner))
        value = lower_layer(builder, layer, values, parameters, wanted, extra, parts)
        self.graph, self.shape, self.table = builder.graph, value.shape, None
        self.graph.outputs["y"] = result = builder.arrange(value)
        self.result = result.q
        if tabulates:
            levels = torch.arange(
                -128, 128, dtype=torch.int8, device=with_float64(operands[0]).device
            )
            every = torch.meshgrid([levels] * len(operands), indexing="ij")
            self.table = self([x.flatten() for x in every]).view(-1, 256)

    def integers(self, operands: Sequence[Tensor]) -> list[Tensor] | None:
        """The inputs of the graph, or None if an operand is not all finite."""
        if self.takes_integers:
            return list(map(with_float64, operands))
        pairs = zip(operands, self.sources, strict=True)
        found = [integers_of(with_float64(x), q) for x, q in pairs if q]
        return None if any(x is None for x in found) else cast(list[Tensor], found)

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        """The dequantized output."""
        if self.table is not None:
            return look_up(self.table, inputs[0], inputs[-1])
        (result,) = execute(self.graph, inputs)
        return reals_of(result, self.result.scale, self.result.zero_point).reshape(self.shape)


def _run_layer(
    encoded: str,
    like: Tensor,
    operands: list[Tensor],
    grids: list[Tensor | None],
    parameters: list[Tensor | None],
    output_grid: Tensor,
    inner_grids: list[Tensor],
    extra: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The layer's dequantized output, shaped as `like`, and the grid that it lies on."""
    result, grid = _allocate(encoded, like, operands, grids, parameters, output_grid)
    if like.numel() == 0:
        return result, grid.copy_(output_grid)
    given = [None if each is None else each.tolist() for each in grids]
    ends = output_grid.tolist(), [each.tolist() for each in inner_grids]
    try:
        program = Program(decode(encoded), operands, given, parameters, *ends, extra)
    except NonFiniteConstant:  # a diverged model evaluates to NaN, as it does in float
        return result.fill_(torch.nan), grid.copy_(output_grid)
    inputs = program.integers(operands) or program.integers([x.nan_to_num() for x in operands])
    assert inputs is not None
    return result.copy_(program(inputs)), output_grid.new_tensor(program.result.grid)


def _allocate(
    encoded: str,
    like: Tensor,
    operands: list[Tensor],
    grids: list[Tensor | None],
    parameters: list[Tensor | None],
    output_grid: Tensor,
    *_: Any,
) -> tuple[Tensor, Tensor]:
    return like.new_empty(like.shape, dtype=torch.float32), output_grid.new_empty(3)


# An op of its own, so that `torch.compile` calls it as it is and cannot change a bit.
_library = torch.library.Library("qat", "FRAGMENT")
_library.define(
    "run_layer(str layer, Tensor like, Tensor[] operands, Tensor?[] grids, Tensor?[] parameters,"
    " Tensor output_grid, Tensor[] inner_grids, Tensor? extra) -> (Tensor, Tensor)"
)
_library.impl("run_layer", _run_layer, "CompositeExplicitAutograd")
torch.library.register_fake("qat::run_layer", _allocate)
run_layer = torch.ops.qat.run_layer
