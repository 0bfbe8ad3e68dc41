"""Which calls give plain values, in the sense of `core/plain.py`."""

import math
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.op import BLOCKING, INDEX_TYPES, Call, Movement, is_real
from qat.core.registry import SPELLINGS
from qat.graph.mask_functions import COMPARISONS, can_follow, plain_name
from qat.graph.trace import TraceNode
from qat.intercept.pytrees import leaves
from qat.intercept.tags import values_read

_EPSILON = 1e-4
# By function, since the compiler cannot read a name.
_NAMES = {
    function.__get__ if name in ("T", "mT") else function: plain_name(name)
    for owner in (F, torch, Tensor)
    for name in dir(owner)
    if can_follow(name) and (callable(function := getattr(owner, name)) or name in ("T", "mT"))
}


def is_plain_call(
    function: Any, args: Any, kwargs: Any, call: Call | None, kind_of: Callable[[Tensor], str]
) -> bool:
    """`kind_of` gives "constant", "data", "plain", or "integer" for the result of a site."""
    if function not in _NAMES:
        return False
    read = read_by(function, args, kwargs, call)
    kinds = [kind_of(x) for x in read]
    if "data" in kinds or all(kind == "constant" for kind in kinds):
        return False
    # Weights are data, even where only plain values act on them.
    pairs = zip(read, kinds, strict=True)
    has_weights = any(kind == "constant" and is_real(x) and x.numel() > 1 for x, kind in pairs)
    if has_weights and _NAMES[function] not in COMPARISONS:
        return False
    if call is None:
        return True
    if call.op.has_indices and any(kind_of(x) != "constant" for x in call.operands[1:]):
        return False
    # Token numbers that are only moved keep their sites, and so their integer operators.
    is_move = isinstance(call.op, Movement) or (call.op.is_alias and not call.settings.makes_float)
    return not (is_move and kinds[0] == "integer" and read[0].dtype in INDEX_TYPES)


def may_take_mask(function: Any) -> bool:
    """To any other function, real values are data wherever they come from."""
    return function in _NAMES or function in SPELLINGS


def read_by(function: Any, args: Any, kwargs: Any, call: Call | None) -> list[Tensor]:
    if call is not None and call.op.is_alias:  # `mask.type_as(x)` reads nothing of `x`
        return list(call.operands)
    return values_read(function, args, kwargs)


def as_plain(node: TraceNode, arguments: Any, known: Container[Tensor]) -> TraceNode:
    """`known` are the tensors among the arguments that are no constants."""
    node, name = replace(node, is_integer=True, is_plain=True, problem=None), plain_name(node.name)
    if not node.dtype.is_floating_point:
        return node
    given = [x for _, x in leaves(arguments) if isinstance(x, (int, float, Tensor))]
    numbers = [float(x) for x in given if not isinstance(x, Tensor) or _is_number(x, known)]
    is_huge = name == "log" or any(-abs(number) <= BLOCKING for number in numbers)
    is_whole = name not in ("div", "log", "dropout") and all(map(_is_near_whole, numbers))
    is_whole &= name != "mul" or not numbers  # which could be small, or make an epsilon large
    return replace(
        node,
        is_huge=is_huge or any(source.is_huge for source in node.sources),
        is_fraction=not is_whole or any(source.is_fraction for source in node.sources),
    )


def _is_number(x: Tensor, known: Container[Tensor]) -> bool:
    return x.numel() == 1 and x.is_floating_point() and not (x.is_meta or x in known)


def _is_near_whole(number: float) -> bool:
    """As an epsilon is, that keeps a count from zero."""
    return math.isfinite(number) and abs(number - round(number)) <= _EPSILON


def kind_of_node(node: TraceNode | None) -> str:
    if node is None:
        return "constant"
    return "plain" if node.is_plain else "integer" if node.is_integer else "data"
