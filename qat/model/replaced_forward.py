"""Code that unwraps `forward`, as Accelerate's `unwrap_model` does, may strip the patch too."""

import warnings
from collections.abc import Iterator
from types import MethodType
from typing import Any

from qat.errors import QatWarning
from qat.intercept.forward import PatchedForward


def patch_again(forward: PatchedForward) -> bool:
    """Put `forward` back if the class's own method has taken its place, and say whether it had."""
    own = vars(forward.module)
    current = own.get("forward")
    if current is forward:
        return False
    methods = _layers(type(forward.module).forward)
    if current is not None and not (
        isinstance(current, MethodType) and current.__func__ in methods
    ):
        return False  # a wrapper, which calls the patch
    own["forward"], forward.inner = forward, None
    return True


def warn_if_stripped(root: PatchedForward) -> None:
    """For a call of a submodule, which is the first sign of it."""
    if patch_again(root):
        warnings.warn(
            "the model's forward was replaced after qat.prepare, so in this call only its "
            "submodules are quantized. Later calls are quantized in full.",
            QatWarning,
            stacklevel=2,
        )


def _layers(function: Any) -> Iterator[Any]:
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)
