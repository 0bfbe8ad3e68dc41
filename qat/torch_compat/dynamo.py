"""`torch.compile` must trace a call of a prepared model whole, or not at all.

Tags on tensors do not survive a graph break, and a layer whose operand has none would run in float.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch

from qat.errors import QatError
from qat.torch_compat.versions import private

Function = TypeVar("Function", bound=Callable[..., Any])

_failures: list[str] = []
_OPERATORS = {
    function.__name__: function
    for name in ("rsub", "rtruediv", "rmod", "floordiv", "rfloordiv", "pow", "ipow", "rpow")
    if isinstance(function := getattr(torch.Tensor, f"__{name}__"), FunctionType)
}


def as_registered(function: Any) -> Any:
    """The compiler hands over an operator that is written in Python as a key that no dict has."""
    if isinstance(function, FunctionType):
        return _OPERATORS.get(function.__name__, function)
    return function


@functools.cache
def run_eagerly_after_graph_break(function: Callable[..., Any]) -> None:
    """After a graph break inside `function`, the compiler leaves it and all that it calls alone.

    A failure matters only to a script that compiles, so it is kept for `require_support`.
    """
    try:
        _skip_frame(function)
    except QatError as error:
        _failures.append(str(error))


@private("torch.compile")
def _skip_frame(function: Callable[..., Any]) -> None:
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def require_support() -> None:
    """Call it while tracing."""
    if _failures:
        raise QatError(_failures[0])


@private("torch.compile")
def graph_break(reason: str) -> None:
    """Stop tracing. With `fullgraph=True`, that is an error which shows the reason."""
    torch._dynamo.graph_break(msg=reason)


@private("torch.compile")
def mark_static(x: torch.Tensor) -> None:
    """Or `mode="reduce-overhead"` would make no CUDA graph of a call that writes to `x`."""
    torch._dynamo.mark_static_address(x, guard=False)


def run_while_tracing(function: Function) -> Function:
    """What `torch.compiler.assume_constant_result` does, without importing the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
