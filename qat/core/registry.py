"""From PyTorch's functions to ops."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from qat.core.op import Call, UnsupportedOp
from qat.registries import register_once
from qat.torch_compat.functions import call_through_mode

Function = Callable[..., Any]
Parser = TypeVar("Parser", bound=Callable[..., Call])
Body = TypeVar("Body", bound=Function)


class Spelling(NamedTuple):
    parser: Callable[..., Call]  # takes the function's own arguments
    inplace: bool


class Decomposition(NamedTuple):
    body: Function  # runs in place of the function, and calls covered ones
    applies: Callable[..., bool] | None


SPELLINGS: dict[Function, Spelling] = {}
DECOMPOSITIONS: dict[Function, Decomposition] = {}
ON_COMPLEX: dict[Function, Decomposition] = {}  # for calls that have a complex operand

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def register_op(*functions: Any, inplace: Sequence[Any] = ()) -> Callable[[Parser], Parser]:
    """Have a parser turn the arguments of these functions into a `Call`."""

    def register(parser: Parser) -> Parser:
        for group, is_inplace in (functions, False), (inplace, True):
            for function in dict.fromkeys(group):  # PyTorch has several names for some
                register_once(SPELLINGS, function, Spelling(parser, is_inplace))
        return parser

    return register


def register_decomposition(
    *functions: Any, when: Callable[..., bool] | None = None
) -> Callable[[Body], Body]:
    def register(body: Body) -> Body:
        for function in dict.fromkeys(functions):
            register_once(DECOMPOSITIONS, function, Decomposition(body, when))
        return body

    return register


def register_complex(
    *functions: Any, when: Callable[..., bool] | None = None
) -> Callable[[Body], Body]:
    def register(body: Body) -> Body:
        for function in dict.fromkeys(functions):
            register_once(ON_COMPLEX, function, Decomposition(body, when))
        return body

    return register


def primitive(parser: Callable[..., Call]) -> Function:
    """A function of our own, for decompositions to call. It is intercepted as PyTorch's are."""

    def plain(*args: Any) -> Any:
        call = parser(*args)
        return call.op.compute(call)

    def function(*args: Any) -> Any:
        return call_through_mode(function, args, plain)

    register_op(function)(parser)
    return function


def decomposition_of(function: Any, args: Sequence[Any]) -> Decomposition | None:
    if function in ON_COMPLEX and _holds_complex(args[:2]):
        return ON_COMPLEX[function]
    return DECOMPOSITIONS.get(function)


def _holds_complex(x: Any) -> bool:
    if isinstance(x, (list, tuple)):
        return any(_holds_complex(each) for each in x)
    return isinstance(x, complex) or (isinstance(x, Tensor) and x.is_complex())


def decomposes(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if function not in DECOMPOSITIONS and function not in ON_COMPLEX:
        return False
    if not (found := decomposition_of(function, args)) or kwargs.get("out") is not None:
        return False
    applies = found.applies
    return applies is None or applies(*args, **torch_keywords(kwargs))


def torch_keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {_NUMPY_KEYWORDS.get(key, key): kwargs[key] for key in kwargs if key != "out"}


def parse(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    """The call of a function in `SPELLINGS`.

    Raises `UnsupportedOp` for a use that is not covered, and `TypeError` for arguments that the
    parser does not take.
    """
    parser, inplace = SPELLINGS[function]
    if "out" in kwargs or "axis" in kwargs or "keepdims" in kwargs:
        if kwargs.get("out") is not None:
            raise UnsupportedOp("with out=")
        kwargs = torch_keywords(kwargs)
    call = parser(*args, **kwargs)
    return Call(call.op, call.operands, call.settings, call.parameters, True) if inplace else call


def parser_takes(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Tells a `TypeError` for an unknown overload from one that is a fault inside the parser."""
    try:
        inspect.signature(SPELLINGS[function].parser).bind(*args, **torch_keywords(kwargs))
    except TypeError:
        return False
    return True


def per_axis(setting: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """A size, stride or padding with one entry for each spatial axis."""
    values = tuple(setting) if isinstance(setting, (tuple, list)) else (setting,)
    return values * rank if len(values) == 1 else values
