"""The one module that pickled models name, so that all the others are free to move.

A name given here is a stored format, and must keep working in every later release.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Named = TypeVar("Named", bound=Callable[..., Any])


def pickled_as(name: str) -> Callable[[Named], Named]:
    """Make pickles refer to a class or function as `qat.pickling.<name>`."""

    def register(named: Named) -> Named:
        named.__module__, named.__qualname__ = __name__, name
        globals()[name] = named
        return named

    return register
