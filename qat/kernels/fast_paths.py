"""The switch that turns every fast path off, so that only plain PyTorch code runs."""

import os

from torch import Tensor

from qat.errors import QatError

_SETTING = os.environ.get("QAT_FAST_PATHS", "").strip() or "1"
if _SETTING not in ("0", "1"):
    raise QatError(f"QAT_FAST_PATHS={_SETTING!r} is not supported. Use 0 or 1.")

ENABLED = _SETTING == "1"


def on_cpu(x: Tensor) -> bool:
    """Whether a CPU fast path may take `x`."""
    return ENABLED and x.is_cpu
