"""Private functions that public ones call, and that the interception therefore sees."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from qat.torch_compat.versions import private, private_function

pack_padded_sequence = private_function("_pack_padded_sequence", "packed sequences")
pad_packed_sequence = private_function("_pad_packed_sequence", "packed sequences")
pad = private_function("_C._nn.pad", "padding")

_mode_count = private_function("_C._len_torch_function_stack", "intercepting ops")
_pop_mode = private_function("overrides._pop_mode_temporarily", "intercepting ops")

# These functions read a mask's values only to see whether they can do without the mask.
_MASK_SHORTCUTS = {
    *("_detect_is_causal_mask", "_ignore_causal_mask_sdpa", "_ignore_bidirectional_mask_sdpa"),
    *("_prepare_4d_attention_mask_for_sdpa", "_can_skip_bidirectional_mask_xpu"),
}


def call_through_mode(
    function: Callable[..., Any], args: tuple[Any, ...], plain: Callable[..., Any]
) -> Any:
    """What `handle_torch_function` does, in a way that `torch.compile` can follow."""
    if not _mode_count():
        return plain(*args)
    with _pop_mode() as mode:
        return mode.__torch_function__(function, (), args, {})


def is_mask_shortcut(function: Any) -> bool:
    """Whether PyTorch or Transformers is asking if an attention mask is trivial."""
    frame = _calling_frame() if function is Tensor.__bool__ else None
    return (
        frame is not None
        and frame.f_code.co_name in _MASK_SHORTCUTS
        and frame.f_globals.get("__name__", "").startswith(("torch.", "transformers."))
    )


def is_sorting_sequences() -> bool:
    """Whether the op being intercepted was called by PyTorch's code for packed sequences."""
    frame = _calling_frame()
    files = nn.utils.rnn.__file__, nn.modules.rnn.__file__
    return frame is not None and frame.f_code.co_filename in files


def _calling_frame() -> FrameType | None:
    frame: FrameType | None = None if torch.compiler.is_compiling() else sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("qat."):
        frame = frame.f_back
    return frame


@private("copying tensors")
def copy_all(destinations: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(destinations, sources)
