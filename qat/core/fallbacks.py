"""What runs in place of a function that has no op of its own.

Unlike a decomposition in the registry, a fallback runs only where the function is on the way from
an input to an output. In a loss or on constants, PyTorch's own function runs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from qat.core.registry import Body, Function, torch_keywords
from qat.core.signatures import Signature, signature_of, tensors_of
from qat.registries import register_once

# From a signature to a function of the call's tensors, which calls covered ones.
Finder = Callable[[Signature], Function | None]


class Fallback(NamedTuple):
    body: Function
    applies: Callable[..., bool] | None
    needs_all_data: bool  # whether none of the tensors may be a constant or a mask


FALLBACKS: dict[Function, Fallback] = {}
FINDERS: list[Finder] = []
_FOUND: dict[Signature, Function | None] = {}
_MOST_SIGNATURES = 4096

LOSS_WORDS = "loss", "entropy", "kl_div"


def register_fallback(
    *functions: Any, when: Callable[..., bool] | None = None, needs_all_data: bool = False
) -> Callable[[Body], Body]:
    """For a function that PyTorch's own decomposition would serve badly, or not at all."""

    def register(body: Body) -> Body:
        for function in dict.fromkeys(functions):
            register_once(FALLBACKS, function, Fallback(body, when, needs_all_data))
        return body

    return register


def register_finder(finder: Finder) -> Finder:
    FINDERS.append(finder)
    return finder


def has_written_fallback(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if function not in FALLBACKS:
        return False
    applies = FALLBACKS[function].applies
    return applies is None or applies(*args, **torch_keywords(kwargs))


def find_fallback(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], is_data: Sequence[bool]
) -> Callable[[], Any] | None:
    """The call in terms of covered functions. `is_data` has a flag for each of `tensors_of`."""
    if kwargs.get("out") is not None:
        return None
    if has_written_fallback(function, args, kwargs):
        written = FALLBACKS[function]
        if written.needs_all_data and not all(is_data):
            return None
        return lambda: written.body(*args, **torch_keywords(kwargs))
    if (signature := signature_of(function, args, kwargs, is_data)) is None:
        return None
    if signature not in _FOUND:
        if len(_FOUND) >= _MOST_SIGNATURES:
            del _FOUND[next(iter(_FOUND))]
        _FOUND[signature] = next(filter(None, (find(signature) for find in FINDERS)), None)
    body = _FOUND[signature]
    return None if body is None else lambda: body(*tensors_of(args, kwargs))
