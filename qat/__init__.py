"""Quantization-aware training in PyTorch, with export to TFLite that is exact to the bit."""

import torch as _torch

from qat.torch_compat.versions import check_version as _check_version

_check_version(_torch.__version__)

# ruff: noqa: E402
from qat import nn
from qat.config import Config, Rule
from qat.deploy.exporting import export
from qat.deploy.verifying import verify
from qat.diagnosis.logging import log
from qat.diagnosis.reporting import report
from qat.diagnosis.summarizing import summary
from qat.errors import QatError, QatWarning
from qat.searching.searching import search
from qat.training import calibrate, freeze, prepare
from qat.tuning.tuning import tune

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
    "tune",
    "verify",
]
