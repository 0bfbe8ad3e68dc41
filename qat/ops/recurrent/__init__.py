"""LSTM and GRU. PyTorch's functions are taken apart into one op for each layer and direction."""

from qat.ops.recurrent import spellings  # noqa: F401
