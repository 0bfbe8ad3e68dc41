"""What describes an op, and the registry from PyTorch's spellings to ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import _pop_mode_temporarily

from qat.numerics.scales import Format, Quantization
from qat.tflite.builder import Builder
from qat.tflite.layout import Value
from qat.tflite.ops.activations import INT16_UNIT
from qat.tflite.ops.movement import MOST_AXES

LITERT = "reference", "xnnpack"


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
    has_weights = False
    is_elementwise = False  # whether one function takes each element of the operands to the result
    takes_integers = False
    most_axes = MOST_AXES
    has_integer_form = True
    targets: tuple[str, ...] = (*LITERT, "micro")
    int16_targets = targets
    is_singular = False  # whether its value or slope is infinite where the last operand is zero
    inner_formats: tuple[Format, ...] = ()  # of tensors inside it whose ranges are observed

    def __init__(self, name: str) -> None:
        self.name = name
        OPS[name] = self

    def site_settings(self, call: Call) -> tuple[Any, ...]:
        """The settings that tell this call from others, the same in training and evaluation."""
        return call.settings

    def fixed_at(self, bits: int) -> Quantization | None:
        return self.fixed and (INT16_UNIT if bits == 16 else self.fixed)

    def adds_values(self, settings: tuple[Any, ...]) -> bool:
        """Whether a result that shares its input's scale can still lie outside its range."""
        return False

    def inner_values(self, call: Call) -> list[Tensor]:
        """What the ranges of `inner_formats` must cover."""
        return []

    def constant_operand(self, position: int, constant: Tensor) -> Tensor:
        """What the file stores for it."""
        return constant

    def source_axis(self, settings: tuple[Any, ...], axis: int) -> int:
        """The axis of the operands that a leading axis of the result comes from."""
        return axis

    def compute(self, call: Call) -> Any:
        """The result in float, never in place. Of several, the first is the site's own."""
        raise NotImplementedError

    def lower(self, builder: Builder, job: Lowering) -> Value:
        """Append the runtime's operators."""
        raise NotImplementedError


class Movement(Op):
    """It picks or reorders the values of one operand, of any type, so float computes it exactly."""

    rule = ScaleRule.SAME
    rounds = absorbs_clamp = False
    takes_integers = True


class Call(NamedTuple):
    """One call's arguments in a form that does not depend on its spelling."""

    op: Op
    operands: tuple[Tensor, ...]
    settings: tuple[Any, ...] = ()  # plain data
    parameters: tuple[Tensor | None, ...] = ()
    inplace: bool = False
    extra: Any = None  # what the op needs that is no part of the model, such as lengths


class Layer(NamedTuple):
    """An op with what is folded and fused into it. Plain data, so it can travel as JSON."""

    op: str
    settings: tuple[Any, ...]
    bounds: tuple[float, float]
    norm_eps: float | None
    per_channel: bool
    quantized: bool
    target: str = "reference"
    form: str = ""  # of a recurrent layer
    bits: int = 8
    weight_bits: int = 8
    clips_weights: bool = False  # to the range with the least error, and not to their extremes


class Lowering(NamedTuple):
    layer: Layer
    operands: list[Value]
    parameters: Sequence[Tensor | None]  # weight and bias, then the batch norm's four
    output: Quantization | None  # None for a float layer
    extra: Any = None
    inner: Sequence[Quantization] = ()


OPS: dict[str, Op] = {}
# A parser takes the spelling's own arguments. The flag says that the spelling works in place.
SPELLINGS: dict[Callable[..., Any], tuple[Callable[..., Call], bool]] = {}
# Functions that are run as these, which call covered ones.
COMPOSITES: dict[Callable[..., Any], Callable[..., Any]] = {}
CONDITIONS: dict[Callable[..., Any], Callable[..., bool]] = {}  # for those that not always are

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
Parser = TypeVar("Parser", bound=Callable[..., Call])
Body = TypeVar("Body", bound=Callable[..., Any])


def spelled(*functions: Any, inplace: Sequence[Any] = ()) -> Callable[[Parser], Parser]:
    def register(parser: Parser) -> Parser:
        SPELLINGS.update(dict.fromkeys(functions, (parser, False)))
        SPELLINGS.update(dict.fromkeys(inplace, (parser, True)))
        return parser

    return register


def composite(*functions: Any, when: Callable[..., bool] | None = None) -> Callable[[Body], Body]:
    def register(body: Body) -> Body:
        COMPOSITES.update(dict.fromkeys(functions, body))
        CONDITIONS.update(dict.fromkeys(functions, when) if when else {})
        return body

    return register


def primitive(parser: Callable[..., Call]) -> Callable[..., Any]:
    """A function of our own, for composites to call. It is intercepted as PyTorch's are."""

    def function(*args: Any) -> Any:
        # What `handle_torch_function` does, in a way that `torch.compile` can follow.
        if torch._C._len_torch_function_stack():
            with _pop_mode_temporarily() as mode:
                return mode.__torch_function__(function, (), args, {})
        call = parser(*args)
        return call.op.compute(call)

    spelled(function)(parser)
    return function


def is_composite(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if function not in COMPOSITES or kwargs.get("out") is not None:
        return False
    return function not in CONDITIONS or CONDITIONS[function](*args, **torch_keywords(kwargs))


def torch_keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {_NUMPY_KEYWORDS.get(key, key): kwargs[key] for key in kwargs if key != "out"}


def parse(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    """The call of a function in `SPELLINGS`. Raises `Uncovered` for a use that is not covered."""
    parser, inplace = SPELLINGS[function]
    if kwargs.get("out") is not None:
        raise Uncovered("with out=")
    try:
        call = parser(*args, **torch_keywords(kwargs))
    except TypeError:
        raise Uncovered("with these arguments") from None
    return call._replace(inplace=True) if inplace else call


def per_axis(setting: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """A size, stride or padding with one entry for each spatial axis."""
    values = tuple(setting) if isinstance(setting, (tuple, list)) else (setting,)
    return values * rank if len(values) == 1 else values
