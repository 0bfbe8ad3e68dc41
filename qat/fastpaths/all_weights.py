"""On a GPU, one launch rounds the weights of every layer that earlier calls have met."""

from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from qat.execute.mode import FastPath
from qat.execute.modes.fake_quant import FakeQuantMode
from qat.intercept.pytrees import tensors_in
from qat.intercept.tags import READS_METADATA
from qat.kernels.fake_quant import is_eager
from qat.kernels.fast_paths import is_capturing
from qat.kernels.weight_table import Layer, WeightTable
from qat.kernels.weights import with_gradient
from qat.torch_compat.tensors import write_count

_TABLES: WeakKeyDictionary[Any, dict[Hashable, WeightTable]] = WeakKeyDictionary()  # by model


class AllWeights(FastPath):
    """The launch comes before `forward`, so a weight that `forward` may have edited is left out."""

    def __init__(self, mode: FakeQuantMode, path: str) -> None:
        assert mode.opening.blanks is not None
        self.mode, self._device = mode, mode.opening.blanks.device
        self._key = id(mode.plan), path, self._device
        self._tables = _TABLES.setdefault(mode.model, {})
        self._new: dict[Hashable, Layer] = {}
        self._touched: set[int] = set()  # the storages that other ops have got hold of
        self._table = table = self._tables.get(self._key)
        if table is None or not table.is_current():
            self._table = None
            self._tables.pop(self._key, None)
            return
        if is_capturing(mode.opening.blanks):
            self._tables[table] = table  # for good, since the graph will read it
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
        source = layer.source
        if source >= 0 and mode.qparams[source] is not mode.opening.qparams[source]:
            return None  # the input has just been given its first range, or been widened
        if self._is_touched(layer) or write_count(weight) != self._writes[key]:
            return None
        rounded, scales = table.part(key, self._rounded)
        return with_gradient(weight, rounded, scales, layer.limit, layer.taps), scales

    def _is_touched(self, layer: Layer) -> bool:
        return bool(self._touched) and any(
            x is not None and x.untyped_storage().data_ptr() in self._touched for x in layer.tensors
        )

    def _note(self, key: Hashable, layer: Layer) -> None:
        """A tensor that `forward` computes would have another address at each call."""
        weight, bias, _mean, _variance, *affine = layer.tensors
        is_lasting = all(p is None or type(p) is nn.Parameter for p in (weight, bias, *affine))
        is_dense = all(x is None or x.is_contiguous() for x in layer.tensors[1:])
        if is_lasting and is_dense and layer.weight.device == self._device:
            self._new[key] = layer

    def before_other(self, function: Any, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, ...]:
        if self._table is not None and function not in READS_METADATA:
            for x in tensors_in((args, kwargs)):
                if is_eager(x) and x.layout == torch.strided:
                    self._touched |= self._table.storages & {x.untyped_storage().data_ptr()}
        return args

    def close(self) -> None:
        new, self._new = self._new, {}
        if new and not is_capturing(next(iter(new.values())).weight):
            known = self._table.layers if self._table else {}
            self._tables[self._key] = WeightTable({**known, **new})
