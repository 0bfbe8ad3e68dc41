"""What describes an op, and the registry from PyTorch's spellings to ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from qat.numerics.scales import Quantization
from qat.tflite.builder import Builder
from qat.tflite.layout import Value


class Uncovered(Exception):
    """A known function, used in a way that has no integer form yet."""


class ScaleRule(Enum):
    OBSERVED = "observed"
    FIXED = "fixed"
    SAME = "same as the input"


class Op:
    """One operation, whichever way it was spelled."""

    rule = ScaleRule.OBSERVED
    fixed: Quantization | None = None
    # Whether the result can fall between the levels of the input, and so must be rounded.
    rounds = True
    absorbs_clamp = True
    # Whether the backward pass reads the operands, which an in-place spelling overwrites.
    saves_operands = False

    def __init__(self, name: str) -> None:
        self.name = name
        OPS[name] = self

    def site_settings(self, call: Call) -> tuple[Any, ...]:
        """The settings that tell this call from others, the same in training and evaluation."""
        return call.settings

    def compute(self, call: Call) -> Tensor:
        """The result in float, never in place."""
        raise NotImplementedError

    def lower(self, builder: Builder, job: Lowering) -> Value:
        """Append the runtime's operators."""
        raise NotImplementedError


class Call(NamedTuple):
    """One call's arguments in a form that does not depend on its spelling."""

    op: Op
    operands: tuple[Tensor, ...]
    settings: tuple[Any, ...] = ()  # plain data
    parameters: tuple[Tensor | None, ...] = ()
    inplace: bool = False


class Layer(NamedTuple):
    """An op with what is folded and fused into it. Plain data, so it can travel as JSON."""

    op: str
    settings: tuple[Any, ...]
    bounds: tuple[float, float]
    norm_eps: float | None
    per_channel: bool
    quantized: bool


class Lowering(NamedTuple):
    layer: Layer
    operands: list[Value]
    parameters: Sequence[Tensor | None]  # weight and bias, then the batch norm's four
    output: Quantization | None  # None for a float layer


OPS: dict[str, Op] = {}
# A parser takes the spelling's own arguments. The flag says that the spelling works in place.
SPELLINGS: dict[Callable[..., Any], tuple[Callable[..., Call], bool]] = {}

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
Parser = TypeVar("Parser", bound=Callable[..., Call])


def spelled(*functions: Any, inplace: Sequence[Any] = ()) -> Callable[[Parser], Parser]:
    def register(parser: Parser) -> Parser:
        SPELLINGS.update(dict.fromkeys(functions, (parser, False)))
        SPELLINGS.update(dict.fromkeys(inplace, (parser, True)))
        return parser

    return register


def parse(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    """The call of a function in `SPELLINGS`. Raises `Uncovered` for a use that is not covered."""
    parser, inplace = SPELLINGS[function]
    if kwargs.get("out") is not None:
        raise Uncovered("with out=")
    keywords = {_NUMPY_KEYWORDS.get(key, key): kwargs[key] for key in kwargs if key != "out"}
    try:
        call = parser(*args, **keywords)
    except TypeError:
        raise Uncovered("with these arguments") from None
    return Call(call.op, call.operands, call.settings, call.parameters, True) if inplace else call


def per_axis(setting: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """A size, stride or padding with one entry for each spatial axis."""
    values = tuple(setting) if isinstance(setting, (tuple, list)) else (setting,)
    return values * rank if len(values) == 1 else values
