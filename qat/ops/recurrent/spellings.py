"""PyTorch's recurrent functions, written in terms of single layers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.registry import register_decomposition
from qat.ops.recurrent.cell import Cell, Weights
from qat.ops.recurrent.layer import final_state, recurrent_layer
from qat.ops.recurrent.packing import repack
from qat.torch_compat.functions import pad_packed_sequence


class Variant(NamedTuple):
    """The options beyond PyTorch's, and the peephole and norm weights by the layer's label."""

    cell: Cell
    more: dict[str, tuple[Tensor | None, Tensor | None]]


def _sequence(variant: Variant, *args: Any) -> tuple[Tensor, ...]:
    """Takes the arguments of `torch.lstm` and its kind, plain or packed."""
    if isinstance(args[3], bool):
        x, states, *rest, batch_first = args
        y, *finals = _layers(variant, x.transpose(0, 1) if batch_first else x, None, states, *rest)
        return y.transpose(0, 1) if batch_first else y, *finals
    data, batch_sizes, *rest = args
    x, lengths = pad_packed_sequence(data, batch_sizes, False, 0.0, len(batch_sizes))
    active = (torch.arange(len(x), device="cpu")[:, None] < lengths).to(x.device, torch.int8)
    y, *finals = _layers(variant, x, active, *rest)
    return repack(y, lengths)[0], *finals


def _layers(
    variant: Variant,
    x: Tensor,
    active: Tensor | None,
    states: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    depth: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> list[Tensor]:
    states, directions = _listed(states), 2 if bidirectional else 1
    count, finals = len(parameters) // (depth * directions), []
    for level in range(depth):
        if level:
            x = F.dropout(x, dropout, training)
        outputs = []
        for reverse in (False, True)[:directions]:
            index, label = level * directions + reverse, f"l{level}{'_reverse' * reverse}"
            own: list[Any] = list(parameters[index * count : (index + 1) * count])
            own[2:2] = [] if has_biases else [None, None]
            cell = variant.cell._replace(label=label, reverse=reverse, projects=len(own) == 5)
            weights = _weights(variant, label, own)
            y, *last = recurrent_layer(x, [state[index] for state in states], weights, cell, active)
            outputs.append(y)
            finals.append([final_state(y, state, number) for number, state in enumerate(last)])
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return [x, *map(torch.stack, zip(*finals, strict=True))]


def _cell(variant: Variant, x: Tensor, states: Any, *parameters: Tensor | None) -> Any:
    weights = _weights(variant, "", parameters)
    for state in _listed(states):
        if state.shape != (len(x), weights.recurrent.shape[1]):
            raise RuntimeError(
                f"a state of shape {list(state.shape)} does not fit the cell's input"
            )
    y, _, *c = recurrent_layer(x.unsqueeze(0), _listed(states), weights, variant.cell, None)
    return (y.squeeze(0), final_state(y, c[0], 1)) if c else y.squeeze(0)


def _weights(variant: Variant, label: str, own: Sequence[Tensor | None]) -> Weights:
    every: list[Any] = [*[*own, None, None, None][:5], *variant.more.get(label, ())]
    return Weights(*every)


def _listed(states: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [states] if isinstance(states, Tensor) else list(states)


_SPELLINGS = (
    (torch.lstm, torch.lstm_cell, Cell(is_lstm=True)),
    (torch.gru, torch.gru_cell, Cell(is_lstm=False)),
    (torch.rnn_tanh, torch.rnn_tanh_cell, Cell(is_lstm=False, nonlinearity="tanh")),
    (torch.rnn_relu, torch.rnn_relu_cell, Cell(is_lstm=False, nonlinearity="relu")),
)
# Each takes a `Variant`, and then the arguments of PyTorch's function.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
for _of_layers, _of_cell, _plain in _SPELLINGS:
    for _function, _body in (_of_layers, _sequence), (_of_cell, _cell):
        FUNCTIONS[_function] = _body
        register_decomposition(_function)(partial(_body, Variant(_plain, {})))
