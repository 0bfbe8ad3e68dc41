"""One file for each value of `Config.target`, and for the runtimes behind them."""

from qat.registries import import_submodules
from qat.targets.registry import TARGETS, register_target
from qat.targets.runtimes import RUNTIMES

import_submodules(__name__)

__all__ = ["RUNTIMES", "TARGETS", "register_target"]
