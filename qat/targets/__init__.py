"""One file for each value of `Config.target`, and for the runtimes behind them."""

from qat.registries import import_submodules
from qat.targets.registry import TARGETS, register_target
from qat.targets.releases import faults_to_avoid, needs, require_version
from qat.targets.runtimes import RUNTIMES
from qat.targets.xnnpack import XNNPACK as DEFAULT_INTERPRETER

import_submodules(__name__)

__all__ = [
    "DEFAULT_INTERPRETER",
    "RUNTIMES",
    "TARGETS",
    "faults_to_avoid",
    "needs",
    "register_target",
    "require_version",
]
