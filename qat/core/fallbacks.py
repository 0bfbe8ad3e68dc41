"""What runs in place of a function that has no op of its own.

Unlike a decomposition in the registry, a fallback runs only where the function is on the way from
an input to an output. In a loss or on constants, PyTorch's own function runs.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from qat.core.registry import Body, Function, torch_keywords
from qat.core.signatures import Signature, described, signature_of, tensors_of
from qat.registries import register_once
from qat.torch_compat.dynamo import run_while_tracing

# From a signature to a function of the call's tensors, which calls covered ones.
Finder = Callable[[Signature], Function | None]


class Fallback(NamedTuple):
    body: Function
    applies: Callable[..., bool] | None
    # Whether it is for a covered function, where a tensor after the first depends on the input.
    for_computed_weights: bool


FALLBACKS: dict[Function, Fallback] = {}
FINDERS: list[Finder] = []
_NAMES: dict[Any, str] = {}  # in `_Found`, by function and arguments
_COUNTER = itertools.count()
_MOST_SIGNATURES = 4096

MOST_PAIRS = 2**28  # elements, for a fallback that pairs each of one tensor with each of another
LOSS_WORDS = "loss", "entropy", "kl_div"


def register_fallback(
    *functions: Any, when: Callable[..., bool] | None = None, for_computed_weights: bool = False
) -> Callable[[Body], Body]:
    """For a function that PyTorch's own decomposition would serve badly, or not at all."""

    def register(body: Body) -> Body:
        for function in dict.fromkeys(functions):
            register_once(FALLBACKS, function, Fallback(body, when, for_computed_weights))
        return body

    return register


def register_finder(finder: Finder) -> Finder:
    FINDERS.append(finder)
    return finder


def has_written_fallback(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if function not in FALLBACKS or FALLBACKS[function].for_computed_weights:
        return False
    applies = FALLBACKS[function].applies
    return applies is None or applies(*args, **torch_keywords(kwargs))


def find_fallback(
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    is_data: Sequence[bool],
    is_covered: bool,
) -> Callable[[], Any] | None:
    """The call in terms of covered functions. `is_data` has a flag for each of `tensors_of`."""

    def written() -> Any:
        return FALLBACKS[function].body(*args, **torch_keywords(kwargs))

    if is_covered:
        is_for_it = function in FALLBACKS and FALLBACKS[function].for_computed_weights
        return written if is_for_it and any(is_data[1:]) else None
    if kwargs.get("out") is not None:
        return None
    if has_written_fallback(function, args, kwargs):
        return written
    if (description := described(args, kwargs, is_data)) is None:
        return None
    body = getattr(_Found, _name_of(function, description))
    return None if body is None else lambda: body(*tensors_of(args, kwargs))


class _Found:
    """Fallbacks as attributes, since the compiler would miss a new entry in a dict."""


@run_while_tracing
def _name_of(function: Any, description: tuple[Any, ...]) -> str:
    if (key := (function, description)) not in _NAMES:
        signature = signature_of(function, description)
        body = next(filter(None, (find(signature) for find in FINDERS)), None)
        if len(_NAMES) >= _MOST_SIGNATURES:
            delattr(_Found, _NAMES.pop(next(iter(_NAMES))))
        setattr(_Found, name := f"fallback_{next(_COUNTER)}", body)
        _NAMES[key] = name
    return _NAMES[key]
