"""Where in the user's code an op is called."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from qat.intercept.forward import PatchedForward

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


def frames_up_to(code: CodeType) -> list[FrameType]:
    """The stack, innermost first, up to the frame that runs `code`."""
    frames, frame = [], sys._getframe(2)  # with the caller's, a cycle would keep its tensors
    while frame.f_back and frame.f_code is not code:
        frames.append(frame)
        frame = frame.f_back
    return frames


@functools.lru_cache(maxsize=1024)
def positions(code: CodeType) -> list[Any]:
    """Each instruction's place in the source. Which one makes a call changes as Python warms up."""
    return list(code.co_positions())


def source_line(frames: list[FrameType]) -> str:
    for frame in frames:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f" ({frame.f_code.co_filename}:{frame.f_lineno})"
    return ""


def in_hook(frames: list[FrameType]) -> bool:
    """Whether `Module.__call__` is running something other than a `forward`."""
    machinery = nn.modules.module.__file__
    return any(
        caller.f_code.co_filename == machinery != frame.f_code.co_filename
        and frame.f_code is not PatchedForward.__call__.__code__
        for frame, caller in itertools.pairwise(frames)
    )
