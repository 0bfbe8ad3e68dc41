"""A trace: the ops of one real call, in float and in evaluation mode."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat.core.op import Op
from qat.errors import QatError
from qat.intercept.borders import Border
from qat.numerics.scales import QuantParams
from qat.tflite.layout import Shape

Address = tuple[str, str]  # a module's path and the name of its parameter or buffer
COMPUTED: Address = "", ""  # of a weight that is neither
Place = tuple[str, Any]  # a module's path, and a function that is called in it


class Problem(NamedTuple):
    """Why a node cannot be quantized. It matters only if the node reaches an output."""

    text: str
    hint: str = ""
    fault: Exception | None = None  # an error in this library, to be raised as it is


class Masking(NamedTuple):
    """How a call that applies an attention mask is planned."""

    op: Op
    settings: Any
    position: int | None  # of the operand that is the mask, if the call was not spelled as masking
    source: TraceNode | None  # None if the mask is a constant


@dataclass(frozen=True, eq=False)
class TraceNode:
    """An input, or one op on values that depend on an input."""

    position: int  # in the trace
    name: str
    path: str = ""
    op: Op | None = None  # None for an input, and for an op that is not covered
    settings: Any = None
    # A constant operand is the word "parameter" or "constant".
    operands: tuple[TraceNode | str, ...] = field(default=(), repr=False)
    parameters: tuple[Address | None, ...] = ()
    constants: tuple[Any, ...] = field(default=(), repr=False)  # see `ConstantOrigins.of`
    own_shapes: tuple[Shape | None, ...] = ()  # of the operands; see `ConstantOrigins.own_shape`
    has_fixed_gains: bool = False  # whether none of its constants is trained or negative
    weight_shape: Shape | None = None
    shape: Shape = ()
    operand_shapes: tuple[Shape, ...] = ()
    dtype: torch.dtype = torch.float32
    is_integer: bool = False  # or plain, and so never rounded
    is_plain: bool = False  # see `core/plain.py`
    is_huge: bool = False  # whether it is plain, and made with a number that may mean infinity
    is_fraction: bool = False  # whether it is plain, and may be far from a whole number
    raw_qparams: QuantParams | None = None  # of an input of pixels or samples
    is_loss: bool = False
    from_integers: bool = False  # whether it comes from integer inputs alone, through no weights
    masking: Masking | None = field(default=None, repr=False)
    problem: Problem | None = None
    source_line: str = ""
    stack: tuple[tuple[int, Any], ...] = field(default=(), repr=False)
    fallbacks: tuple[Place, ...] = field(default=(), repr=False)  # that it is a step of

    @property
    def sources(self) -> list[TraceNode]:
        return [operand for operand in self.operands if isinstance(operand, TraceNode)]

    @property
    def is_count(self) -> bool:
        return self.is_integer and not self.is_fraction

    @property
    def is_input(self) -> bool:
        return not self.stack


@dataclass
class Visit:
    """A module's first call: its arguments, the nodes inside it, and how many calls there were."""

    arguments: dict[str, TraceNode]
    span: slice
    calls: int = 1
    results: set[int] = field(default_factory=set)  # the positions of what any of its calls returns


@dataclass(frozen=True)
class Trace:
    nodes: list[TraceNode]
    outputs: dict[str, TraceNode | None]  # None for a tensor that depends on no input
    visits: dict[str, Visit]
    # Reads of values that come from integer inputs alone: those inputs, and the refusal.
    escapes: list[tuple[set[TraceNode], QatError]]
    retains_activations: bool  # whether the model keeps a feature map from inside its call
    output_shapes: dict[str, Shape] = field(default_factory=dict)  # after any reshape
    # Whether the call changes the model, its arguments or a random generator.
    changes_state: bool = False
    # The arguments that it overwrites or replaces, and the nodes of their new values.
    written: dict[str, TraceNode | None] = field(default_factory=dict)
    writes_through_views: bool = False  # to an argument
    parameter_names: tuple[str, ...] = ()  # of `forward`, passed or not
    kept: tuple[str, ...] = ()  # the inputs that are states which the model keeps
    holders: frozenset[Address] = frozenset()  # the attributes that hold a value of the call
    border: Border | None = None  # if some part of the model is outside the file
    writes_parts: bool = False  # whether writes to parts of tensors were made functional
    # The functions that fallbacks have stood in for, each with the positions of its results.
    fallbacks: dict[Place, set[int]] = field(default_factory=dict)


def constant_kind(constant: Tensor) -> str:
    return "parameter" if isinstance(constant, nn.Parameter) else "constant"


def is_training_input(name: str, training_inputs: tuple[str, ...]) -> bool:
    return any(part in training_inputs for part in name.split("."))


def ancestors(nodes: list[TraceNode], ends: list[TraceNode]) -> list[TraceNode]:
    live = set(ends)
    for node in reversed(nodes):
        if node in live:
            live.update(node.sources)
    return [node for node in nodes if node in live]
