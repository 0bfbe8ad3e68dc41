"""One layer, lowered to the runtime's operators and run on integers."""

import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qat.numerics.scales import Quantization
from qat.ops.base import OPS, Layer, Lowering
from qat.ops.constants import NonFiniteConstant, lower_constant
from qat.tflite.builder import Builder
from qat.tflite.executor import trace
from qat.tflite.layout import Value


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
    """The layer's dequantized output, shaped as `like`, and the grid that it lies on.

    An operand with no grid is a constant. The others lie on their grids, so their integers can be
    recovered exactly.
    """
    layer = decode(encoded)
    builder = Builder(layer.target)
    builder.scope = layer.op
    values: list[Value | Tensor] = []
    inputs = []
    for operand, grid in zip(operands, grids, strict=True):
        if OPS[layer.op].takes_integers:
            inputs.append(with_float64(operand))
            values.append(Value.stored(builder.input("rows", tuple(operand.shape), None, "int32")))
            continue
        if grid is None:
            values.append(with_float64(operand))
            continue
        quantization = Quantization.from_grid(grid.tolist())
        inputs.append(quantization.quantize(with_float64(operand)))
        tensor = builder.input(str(len(inputs)), tuple(operand.shape), quantization)
        values.append(Value.stored(tensor))

    result, grid = _allocate(encoded, like, operands, grids, parameters, output_grid)
    if like.numel() == 0:
        return result, grid.copy_(output_grid)
    try:
        wanted = Quantization.from_grid(output_grid.tolist())
        inner = [Quantization.from_grid(each.tolist()) for each in inner_grids]
        value = lower_layer(builder, layer, values, parameters, wanted, extra, inner)
        output = builder.arrange(value)
    except NonFiniteConstant:  # a diverged model evaluates to NaN, as it does in float
        return result.fill_(torch.nan), grid.copy_(output_grid)
    result.copy_(output.q.dequantize(trace(builder.graph, inputs)[output]))
    return result, output_grid.new_tensor(output.q.grid)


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
