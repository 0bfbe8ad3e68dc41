"""The values of `Config.range_estimator`."""

from qat.quantizers.observer import OBSERVERS
from qat.registries import import_submodules

import_submodules(__name__)

__all__ = ["OBSERVERS"]
