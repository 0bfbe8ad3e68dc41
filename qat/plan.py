"""The module names in models that were pickled whole in format version 1. It has no other use."""

import sys

from qat import pickling

for _name in "distributed", "install", "prepared", "scope":
    sys.modules[f"{__name__}.{_name}"] = pickling
