"""Functions that read the weights of a model which FSDP2 may have sharded."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import nn

from qat.model.distributed import share_now
from qat.torch_compat.fsdp import gathered, is_sharded

Function = TypeVar("Function", bound=Callable[..., Any])


def with_whole_weights(function: Function) -> Function:
    """Gathers them once, so that ranks may then make different numbers of calls."""

    @functools.wraps(function)
    def call(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(model, nn.Module) and is_sharded(model)):
            return function(model, *args, **kwargs)
        share_now(model)
        with gathered(model):
            return function(model, *args, **kwargs)

    return cast(Function, call)
