"""Quantization-aware training in PyTorch, with export to TFLite that is exact to the bit."""

import torch as _torch

if _torch.__version__ < (2, 11):  # type: ignore[operator]
    raise ImportError(f"exact-qat needs PyTorch 2.11 or later, and found {_torch.__version__}")

from qat import nn
from qat.config import Config, Rule
from qat.deploy.exporting import export
from qat.deploy.verifying import verify
from qat.diagnosis.logging import log
from qat.diagnosis.reporting import report
from qat.diagnosis.searching import search
from qat.diagnosis.summarizing import summary
from qat.errors import QatError, QatWarning
from qat.training import calibrate, freeze, prepare

__all__ = [
    "Config",
    "QatError",
    "QatWarning",
    "Rule",
    "calibrate",
    "export",
    "freeze",
    "log",
    "nn",
    "prepare",
    "report",
    "search",
    "summary",
    "verify",
]
