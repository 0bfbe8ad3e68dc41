"""`torch.compile` traces a call of a prepared model whole, or not at all.

Tags on tensors do not survive a graph break, and a layer whose operand has none would run in float.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

Function = TypeVar("Function", bound=Callable[..., Any])


def eager_unless_inlined(function: Function) -> Function:
    """After a graph break inside it, the compiler leaves it and all that it calls alone."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def run_eagerly(reason: str) -> None:
    """While tracing: give up. With `fullgraph=True`, that is an error which shows the reason."""
    torch._dynamo.graph_break(msg=reason)
