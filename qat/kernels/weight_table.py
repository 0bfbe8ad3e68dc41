"""One kernel that finds the scales of many layers' weights and rounds to them, on a GPU.

It reads the weights through a table of their addresses, which is copied to the device once.
`round_rows` is the reference for each layer.
"""

import itertools
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from qat.kernels.fast_paths import gpu

_ALIGNMENT = 64  # in floats; cuBLAS and cuDNN have slower kernels for less
Memory = list[tuple[object, ...]]


class Layer(NamedTuple):
    # The weight, the bias, and a norm's mean, variance, weight and bias. With no mean, the last
    # is a second bias.
    tensors: tuple[Tensor | None, ...]
    eps: float
    source: int  # the row of the input's qparams, or -1
    to_int8_scale: float
    limit: int
    taps: int = 1  # above 1, the result is channels-last
    group: int = 1  # how many rows share a scale

    @property
    def weight(self) -> Tensor:
        assert self.tensors[0] is not None
        return self.tensors[0]

    def is_same(self, other: "Layer") -> bool:
        pairs = zip(self.tensors, other.tensors, strict=True)
        return self[1:] == other[1:] and all(a is b for a, b in pairs)

    def memory(self) -> Memory:
        """Where its tensors lie now. `model.to`, offloading and `p.data = ...` move them."""
        return [(x.data_ptr(), x.shape, x.stride(), x.dtype) for x in self.tensors if x is not None]


class WeightTable:
    def __init__(self, layers: Mapping[Hashable, Layer]) -> None:
        self.layers = dict(layers)
        tensors = [x for layer in layers.values() for x in layer.tensors if x is not None]
        self._memory = {key: layer.memory() for key, layer in layers.items()}
        self.storages = {x.untyped_storage().data_ptr() for x in tensors}
        self._places: dict[Hashable, tuple[tuple[int, ...], int, int]] = {}
        entries, self._size, first_row = [], 0, 0
        for key, layer in layers.items():
            weight, addresses = (
                layer.weight,
                [x is not None and x.data_ptr() for x in layer.tensors],
            )
            sizes = first_row, weight.numel() // len(weight), layer.group
            entries.append([*addresses, *sizes, layer.source, self._size, layer.taps])
            order = torch.channels_last if layer.taps > 1 else torch.preserve_format
            strides = torch.empty_like(weight, device="meta", memory_format=order).stride()
            self._places[key] = strides, self._size, first_row
            self._size += -(-weight.numel() // _ALIGNMENT) * _ALIGNMENT
            first_row += len(weight)
        rows = (itertools.repeat(i, len(each.weight)) for i, each in enumerate(layers.values()))
        numbers = [(each.eps, each.to_int8_scale, each.limit) for each in layers.values()]
        with torch.inference_mode(False):
            self._description = [
                tensors[0].new_tensor(values, dtype=dtype)
                for values, dtype in (
                    (list(itertools.chain(*rows)), torch.int32),
                    (entries, torch.int64),
                    (numbers, torch.float32),
                )
            ]
        self._has_groups = any(layer.group > 1 for layer in layers.values())

    def has_moved(self, key: Hashable) -> bool:
        """Whether the layer's addresses no longer hold."""
        return self.layers[key].memory() != self._memory[key]

    def round(self, qparams: Tensor) -> tuple[Tensor, Tensor]:
        return gpu().round_layers(qparams, self._description, self._size, self._has_groups)

    def part(self, key: Hashable, rounded: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """One layer's rounded weight, and the scales that its rows would have alone."""
        (strides, offset, first_row), shape = self._places[key], self.layers[key].weight.shape
        # As `data`, autograd does not take the layers for views of one tensor.
        weight = rounded[0].as_strided(shape, strides, offset).data
        return weight, rounded[1][first_row : first_row + shape[0]]
