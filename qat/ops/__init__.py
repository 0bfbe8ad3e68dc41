"""A file per family of PyTorch ops: spellings, scale rule, float forward and lowering."""

# Importing a family registers it.
# ruff: noqa: F401
from qat.ops import (
    activations,
    arithmetic,
    attention,
    clamp,
    division,
    embedding,
    indexing,
    layer_norm,
    masking,
    norm,
    padding,
    pointwise,
    pooling,
    recurrent,
    reductions,
    resampling,
    shape,
    weighted,
)
