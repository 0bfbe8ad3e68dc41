"""Drop-in modules that are quantization-aware without `qat.prepare`.

Each takes PyTorch's constructor arguments and has PyTorch's weight names. On its own, or inside a
float model, it quantizes its input, weights and output as its `config` says, and can be calibrated
and exported. Copies and pickles keep that `Config`. `state_dict()` records it, and loading into a
module with another gives a warning.

To export a model made of several, give it to `qat.prepare`. Each module is then one of its layers,
so it drops its own ranges and follows the model's `Config`. If the module was given a `config` that
says otherwise, a `QatWarning` lists the differences.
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
