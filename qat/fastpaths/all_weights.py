"""On a GPU, one launch rounds the weights of every layer that earlier calls have met."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from qat.execute.mode import FastPath
from qat.execute.modes.fake_quant import FakeQuantMode
from qat.fastpaths.readback import memory_of
from qat.intercept.pytrees import tensors_in
from qat.intercept.tags import READS_METADATA
from qat.kernels.fast_paths import is_capturing
from qat.kernels.weight_table import Layer, Memory, WeightTable
from qat.kernels.weights import with_gradient
from qat.torch_compat.tensors import write_count


@dataclass
class _Known:
    """What the earlier calls of one plan have found."""

    nodes: object  # held, so that no other plan's have their id
    table: WeightTable | None = None
    moving: set[Hashable] = field(default_factory=set)  # layers whose memory changes within a call
    captured: set[WeightTable] = field(default_factory=set)  # for good, since CUDA graphs read them


_KNOWN: WeakKeyDictionary[Any, dict[Hashable, _Known]] = WeakKeyDictionary()  # by model


class AllWeights(FastPath):
    """The launch comes before `forward`, so a weight that `forward` may have edited is left out."""

    def __init__(self, mode: FakeQuantMode, path: str) -> None:
        assert mode.opening.blanks is not None
        self.mode, self._device = mode, mode.opening.blanks.device
        nodes, by_plan = mode.plan.nodes, _KNOWN.setdefault(mode.model, {})
        self._known = known = by_plan.setdefault((id(nodes), path, self._device), _Known(nodes))
        self._new: dict[Hashable, tuple[Layer, Memory]] = {}
        self._touched: set[int] = set()  # the storages that other ops have got hold of
        self._table = table = known.table
        if table is None or any(map(table.has_moved, table.layers)):
            self._table = known.table = None
            return
        if is_capturing(mode.opening.blanks):
            known.captured.add(table)
        self._rounded = table.round(self._qparams())
        self._writes = {key: write_count(layer.weight) for key, layer in table.layers.items()}

    def _qparams(self) -> Tensor:
        if (opening := self.mode.opening).table is not None:
            return opening.table
        absent = self.mode.model.observer.table.new_zeros(3)
        return torch.stack([absent if row is None else row for row in opening.qparams])

    def take(self, key: Hashable, layer: Layer) -> tuple[Tensor, Tensor] | None:
        """The rounded weight and its scales. If it is None, a later call may have them."""
        mode, table, weight = self.mode, self._table, layer.weight
        if not (table and key in table.layers and table.layers[key].is_same(layer)):
            self._note(key, layer)
            return None
        if table.has_moved(key):
            self._known.moving.add(key)
            return None
        source = layer.source
        if source >= 0 and mode.qparams[source] is not mode.opening.qparams[source]:
            return None  # the input has just been given its first range, or been widened
        if self._is_touched(layer) or write_count(weight) != self._writes[key]:
            return None
        rounded, scales = table.part(key, self._rounded)
        return with_gradient(weight, rounded, scales, layer.limit, layer.taps), scales

    def _is_touched(self, layer: Layer) -> bool:
        return bool(self._touched) and any(
            x is not None and memory_of(x) in self._touched for x in layer.tensors
        )

    def _note(self, key: Hashable, layer: Layer) -> None:
        """A tensor that `forward` computes would have another address at each call."""
        weight, bias, _mean, _variance, *affine = layer.tensors
        is_lasting = all(p is None or type(p) is nn.Parameter for p in (weight, bias, *affine))
        is_dense = all(x is None or x.is_contiguous() for x in layer.tensors[1:])
        stays = layer.weight.device == self._device and key not in self._known.moving
        # The writes to an inference tensor are not counted.
        if is_lasting and is_dense and stays and not layer.weight.is_inference():
            self._new[key] = layer, layer.memory()

    def before_other(self, function: Any, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, ...]:
        if self._table is not None and function not in READS_METADATA:
            memories = map(memory_of, tensors_in((args, kwargs)))
            self._touched |= self._table.storages.intersection(memories)
        return args

    def close(self) -> None:
        """A weight that has moved since its use may be on the host by now, or freed."""
        new, self._new, known, table = self._new, {}, self._known, self._table
        if not new or is_capturing(self.mode.model.observer.table):
            return
        layers = {key: layer for key, (layer, _) in new.items()}
        known.moving.update(key for key, (layer, at) in new.items() if layer.memory() != at)
        if table is not None:
            known.moving.update(filter(table.has_moved, table.layers.keys() - new.keys()))
            layers = table.layers | layers
        layers = {key: layer for key, layer in layers.items() if key not in known.moving}
        known.table = WeightTable(layers) if layers else None
