"""One file for each value of `Config.target`."""

from qat.registries import import_submodules
from qat.targets.registry import TARGETS, register_target

import_submodules(__name__)

__all__ = ["TARGETS", "register_target"]
