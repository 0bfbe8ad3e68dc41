"""A file per family of PyTorch ops: spellings, scale rule, fake quantization, fusion, lowering."""

from qat.registries import import_submodules

import_submodules(__name__)
