"""The ATen operators behind a function, and PyTorch's decompositions of them."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from qat.torch_compat.versions import private

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_FEATURE = "decomposing functions"


def watching(handler: Handler) -> Any:
    """A context in which `handler` runs in place of each operator, but for those that it calls."""
    return _watcher()(handler)


@functools.cache
@private(_FEATURE)
def _watcher() -> Any:
    base: Any = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode

    class Watcher(base):
        def __init__(self, handler: Handler) -> None:
            super().__init__()
            self.handler = handler

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return self.handler(func, args, kwargs or {})

    return Watcher


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """No mode of anyone's, and no autograd, which would take composite operators apart unasked."""
    with (
        _without_function_modes(),
        _without_dispatch_modes(),
        torch.inference_mode(),
        torch.autocast("cpu", enabled=False),
    ):
        yield


@private(_FEATURE)
def _without_function_modes() -> Any:
    return torch._C.DisableTorchFunction()


@private(_FEATURE)
def _without_dispatch_modes() -> Any:
    return importlib.import_module("torch.utils._python_dispatch")._disable_current_modes()


@private(_FEATURE)
def operator_name(op: Any) -> str:
    """Without the overload, and without the namespace if that is ATen."""
    return str(op._schema.name).removeprefix("aten::")


@private(_FEATURE)
def is_operator(function: Any) -> bool:
    return isinstance(function, torch._ops.OpOverload)


@private(_FEATURE)
def is_mutating(op: Any) -> bool:
    return bool(op._schema.is_mutable)


@private(_FEATURE)
def out_of_place(op: Any) -> Any:
    """The operator that returns what this one writes to its first argument, if there is one."""
    name = operator_name(op)
    packet = getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") else None
    wanted = _argument_types(op)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return next((each for each in overloads if _argument_types(each) == wanted), None)


def _argument_types(op: Any) -> list[str]:
    return [str(argument.type) for argument in op._schema.arguments]


@private(_FEATURE)
def decomposition(op: Any) -> Callable[..., Any] | None:
    """The operator in terms of others. A primitive's is the ATen operator that computes it."""
    if operator_name(op).startswith("prims::"):
        return getattr(op, "impl_aten", None)
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), composite):
        return functools.partial(op._op_dk, composite)
    return importlib.import_module("torch._decomp").decomposition_table.get(op)
