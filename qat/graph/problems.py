"""Whether a traced call is covered, and its `Problem` if it is not."""

from typing import Any

from torch import Tensor

from qat.core.op import RAW_TYPES, Call, Movement, UnsupportedOp, is_real
from qat.core.registry import SPELLINGS, parse, parser_takes
from qat.graph.trace import Problem, TraceNode
from qat.intercept.pytrees import tensors_in
from qat.intercept.tags import RANDOM, name_of

_AS_FLOAT = "Convert the input with .float() first."
_NOISE = "Draw random numbers only `if self.training`, or pass them in as an argument."


def parsed(function: Any, args: tuple[Any, ...], kwargs: Any) -> tuple[Call | None, Problem]:
    """The call, if it is covered, and the problem in case it is not."""
    name = name_of(function)
    if function in RANDOM:
        return None, Problem(f"{name} is random even in eval mode, which a file cannot be", _NOISE)
    try:
        call = parse(function, args, kwargs) if function in SPELLINGS else None
    except UnsupportedOp as reason:
        return None, Problem(f"{name} {reason} is not covered yet")
    except TypeError as error:
        fault = error if parser_takes(function, args, kwargs) else None
        return None, Problem(f"{name} with these arguments is not covered yet", fault=fault)
    return call, Problem(f"{name} is not covered yet")


def problem_of(
    call: Call, name: str, known: dict[Tensor, TraceNode], result: Any
) -> Problem | None:
    try:
        call.op.check_call(call, [x not in known for x in call.operands])
    except UnsupportedOp as reason:
        return Problem(str(reason))
    if any(x.is_complex() for x in tensors_in((call.operands, result))):
        keeps_both_parts = call.op.is_alias and (result.is_complex() or name == "view_as_real")
        return None if keeps_both_parts else Problem(f"{name} of complex values is not covered yet")
    if call.op.is_alias and known[call.operands[0]].is_integer == is_real(result):
        return Problem(f"{name} of integers to float is not covered yet")
    if call.op.is_alias or isinstance(call.op, Movement):
        return None
    if is_raw := [x.dtype for x in tensors_in(result)[:1] if x.dtype in RAW_TYPES]:
        return Problem(f"{name} that gives {is_raw[0]} is not covered", _AS_FLOAT)
    return None
