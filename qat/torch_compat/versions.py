"""The PyTorch releases that are supported, and the error for a private interface that changed."""

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch

from qat.errors import QatError, QatWarning
from qat.troubleshooting import entry_for, see

OLDEST, NEWEST_TESTED = (2, 11), (2, 14)
_TESTED = "{}.{} to {}.{}".format(*OLDEST, *NEWEST_TESTED)

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def check_version(version: str) -> None:
    """A pre-release, such as 2.11.0a0, counts as the release that it leads to."""
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release < OLDEST:
        oldest = "{}.{}".format(*OLDEST)
        error = ImportError(f"exact-qat needs PyTorch {oldest} or later, and found {version}")
        error.add_note(see(entry_for(str(error))))
        raise error
    if release > NEWEST_TESTED:
        warnings.warn(
            f"exact-qat is tested with PyTorch {_TESTED}, and found {version}. Check the exported "
            "file with qat.verify.",
            QatWarning,
            stacklevel=2,
        )


def interface_error(feature: str, cause: object) -> QatError:
    return QatError(
        f"exact-qat relies on a private PyTorch interface for {feature}, and PyTorch "
        f"{torch.__version__} has changed it ({cause}). Upgrade exact-qat, or use PyTorch "
        f"{_TESTED}."
    )


def private(feature: str) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Marks a function that touches private names, and that calls no code of the user's."""

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @functools.wraps(function)
        def guarded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            try:
                return function(*args, **kwargs)
            except (AttributeError, ImportError, KeyError, TypeError) as error:
                raise interface_error(feature, error) from error

        return guarded

    return decorate


def private_function(name: str, feature: str) -> Callable[..., Any]:
    """`torch.<name>` itself, or a function that raises if this release lacks it."""

    def missing(*_: Any, **__: Any) -> NoReturn:
        raise interface_error(feature, f"there is no torch.{name}")

    found: Any = torch
    for part in name.split("."):
        found = getattr(found, part, missing)
    return found
