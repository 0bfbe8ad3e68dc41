"""A file per family of PyTorch ops: spellings, scale rule, float forward and lowering."""

# Importing a family registers it.
from qat.ops import activations, arithmetic, clamp, norm, pooling, shape, weighted  # noqa: F401
