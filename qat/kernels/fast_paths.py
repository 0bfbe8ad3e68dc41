"""Which fast paths may run. One switch turns them all off, so that only plain PyTorch code runs."""

import functools
import importlib
import importlib.util
import os
import warnings
from types import ModuleType

import torch
from torch import Tensor

from qat.errors import QatError, QatWarning

_SETTING = os.environ.get("QAT_FAST_PATHS", "").strip() or "1"
if _SETTING not in ("0", "1"):
    raise QatError(f"QAT_FAST_PATHS={_SETTING!r} is not supported. Use 0 or 1.")

ENABLED = _SETTING == "1"
_HAS_TRITON = importlib.util.find_spec("triton") is not None


def on_cpu(x: Tensor) -> bool:
    """Whether a CPU fast path may take `x`."""
    return ENABLED and x.is_cpu


def on_gpu(x: Tensor) -> bool:
    """Whether a Triton kernel may take `x`."""
    if not (ENABLED and x.is_cuda):
        return False
    return _HAS_TRITON if torch.compiler.is_compiling() else _triton_runs(x.device)


def is_capturing(x: Tensor) -> bool:
    """Whether work on `x` is being recorded as a CUDA graph, whose replays will run no Python."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


@functools.cache
def gpu() -> ModuleType:
    """The Triton back end. It is imported on first use, since Triton is slow to import."""
    return importlib.import_module("qat.kernels.gpu.training")


@functools.cache
def gpu_integer() -> ModuleType:
    """Its integer kernels, for `eval()`."""
    return importlib.import_module("qat.kernels.gpu.integer")


@functools.cache
def _triton_runs(device: torch.device) -> bool:
    try:
        gpu().probe(device)
    except Exception as error:  # a missing compiler, driver or package each raises its own
        if isinstance(error, torch.OutOfMemoryError):
            raise
        warnings.warn(
            f"Triton cannot run on {device} ({type(error).__name__}: {error}), so plain PyTorch "
            "code runs there, which is slower. QAT_FAST_PATHS=0 chooses that with no warning.",
            QatWarning,
            stacklevel=2,
        )
        return False
    return True
