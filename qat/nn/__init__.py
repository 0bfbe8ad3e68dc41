"""Drop-in modules that are quantization-aware without `qat.prepare`.

Each takes PyTorch's constructor arguments and has PyTorch's weight names. On its own it quantizes
its input, weights and output, and can be calibrated and exported. Inside a model given to
`qat.prepare`, it is one of that model's layers, and starts again with that model's ranges.
"""

from qat.nn.modules import Conv1d, Conv2d, FakeQuantize, Linear, Sigmoid, Softmax, Tanh
from qat.nn.recurrent import GRU, LSTM, GRUCell, LSTMCell

__all__ = [
    "GRU",
    "LSTM",
    "Conv1d",
    "Conv2d",
    "FakeQuantize",
    "GRUCell",
    "LSTMCell",
    "Linear",
    "Sigmoid",
    "Softmax",
    "Tanh",
]
