"""Values inside a fused layer, which are computed only if something looks at them.

The user's `forward` expects a tensor from a convolution, from its batch norm and from its ReLU. It
gets placeholders for the first two. One is filled when any op but the layer's next one reads it, or
if the model still holds it when the call ends.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qat.plan.structure import tensors_in

READS_NO_VALUES = {
    *(Tensor.dim, Tensor.size, Tensor.numel, Tensor.is_floating_point),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
}


@dataclass
class Promise:
    tensor: weakref.ref[Tensor]
    step: int
    compute: Callable[[], Tensor] | None  # None if the tensor has its values, and is only watched
    payload: Any  # for the layer's next op


class Deferred:
    def __init__(self, looked_at: set[int]) -> None:
        self.looked_at = looked_at  # the steps with an inner value that was needed
        self.promises: dict[int, Promise] = {}

    def watch(
        self, x: Tensor, step: int, compute: Callable[[], Tensor] | None = None, payload: Any = None
    ) -> Tensor:
        """With `compute`, `x` is a placeholder."""
        key, promises = id(x), self.promises
        promises[key] = Promise(
            weakref.ref(x, lambda _: promises.pop(key, None)), step, compute, payload
        )
        return x

    def promise_of(self, x: Tensor) -> Promise | None:
        return self.promises.get(id(x)) if self.promises else None

    def settle(self, function: Any, arguments: Any) -> None:
        """Call it before an op reads its arguments."""
        if self.promises and function not in READS_NO_VALUES:
            for x in tensors_in(arguments):
                if promise := self.promises.pop(id(x), None):
                    self._keep(promise)

    def settle_all(self) -> None:
        while self.promises:
            self._keep(self.promises.popitem()[1])

    def _keep(self, promise: Promise) -> None:
        self.looked_at.add(promise.step)
        if promise.compute and (tensor := promise.tensor()) is not None:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.data = promise.compute()

    def overwrite(self, x: Tensor, result: Tensor) -> Tensor:
        """`x.copy_(result)`, with no gradient of zeros for what `x` was."""
        promise = self.promises.pop(id(x), None) if self.promises else None
        if promise and promise.compute and result.requires_grad:
            return _Overwrite.apply(x, result, Tensor.set_)
        if promise and promise.compute:
            x.data = result
            return x
        if torch.compiler.is_compiling() or x._is_view() or not result.requires_grad:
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
