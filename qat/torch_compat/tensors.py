"""Views and in-place writes."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from qat.torch_compat.versions import private


@private("following views")
def is_view(x: Tensor) -> bool:
    return x._is_view()


@private("following views")
def base_of(x: Tensor) -> Tensor | None:
    return x._base


@private("following in-place ops")
def write_count(x: Tensor) -> int:
    return x._version


@private("writes through views")
def unintercepted() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()
