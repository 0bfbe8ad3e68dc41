"""A file per family of PyTorch ops: spellings, scale rule, float forward and lowering."""

# Importing a family registers it.
# ruff: noqa: F401
from qat.ops import (
    activations,
    arithmetic,
    clamp,
    embedding,
    indexing,
    norm,
    pooling,
    recurrent,
    shape,
    weighted,
)
