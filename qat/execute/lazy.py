"""Values inside a fused layer, which are computed only if something reads them.

The user's `forward` expects a tensor from a convolution, from its batch norm and from its ReLU. A
fast path gives it placeholders for the first two. One is materialized when any op but the layer's
next one reads it, or if the model still holds it when the call ends.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qat.intercept.pytrees import tensors_in
from qat.intercept.tags import READS_METADATA
from qat.torch_compat.tensors import is_view


@dataclass
class LazyTensor:
    tensor: weakref.ref[Tensor]
    node: int
    compute: Callable[[], Tensor] | None  # None if the tensor has its values, and is only watched
    payload: Any  # for the layer's next op


class LazyTensors:
    def __init__(self, materialized: set[int]) -> None:
        self.materialized = materialized  # the nodes with an inner value that was needed
        self._pending: dict[int, LazyTensor] = {}

    def watch(
        self, x: Tensor, node: int, compute: Callable[[], Tensor] | None = None, payload: Any = None
    ) -> Tensor:
        """With `compute`, `x` is a placeholder."""
        key, pending = id(x), self._pending
        pending[key] = LazyTensor(
            weakref.ref(x, lambda _: pending.pop(key, None)), node, compute, payload
        )
        return x

    def get(self, x: Tensor) -> LazyTensor | None:
        return self._pending.get(id(x)) if self._pending else None

    def materialize(self, function: Any, arguments: Any) -> None:
        """Call it before an op reads its arguments."""
        if self._pending and function not in READS_METADATA:
            for x in tensors_in(arguments):
                if lazy := self._pending.pop(id(x), None):
                    self._fill(lazy)

    def materialize_all(self) -> None:
        while self._pending:
            self._fill(self._pending.popitem()[1])

    def _fill(self, lazy: LazyTensor) -> None:
        self.materialized.add(lazy.node)
        if lazy.compute and (tensor := lazy.tensor()) is not None:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.data = lazy.compute()

    def overwrite(self, x: Tensor, result: Tensor) -> Tensor:
        """`x.copy_(result)`, with no gradient of zeros for what `x` was."""
        lazy = self._pending.pop(id(x), None) if self._pending else None
        if lazy and lazy.compute and result.requires_grad:
            return _Overwrite.apply(x, result, Tensor.set_)
        if lazy and lazy.compute:
            x.data = result
            return x
        if torch.compiler.is_compiling() or is_view(x) or not result.requires_grad:
            return x.copy_(result)
        return _Overwrite.apply(x, result, Tensor.copy_)


class _Overwrite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, result: Tensor, method: Callable[..., Tensor]) -> Tensor:
        ctx.mark_dirty(x)
        return method(x, result)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, gradient, None
