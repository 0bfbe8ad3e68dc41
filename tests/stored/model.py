"""The models of the stored files. Pickles name them, so they must stay as they are."""

import torch
from torch import nn

import qat


class Stored(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 4, 3, padding=1), nn.BatchNorm1d(4)
        self.lstm, self.gru = nn.LSTM(4, 4, batch_first=True), qat.nn.GRU(4, 4, batch_first=True)
        self.layer_norm, self.head = nn.LayerNorm(4), nn.Linear(8, 3)

    def forward(self, x):
        x = self.norm(self.conv(x)).relu().mT
        y = self.layer_norm(self.lstm(x)[0] + self.gru(x)[0])
        return self.head(torch.cat([y.mean(1), x[:, -1].sigmoid()], 1))


class Fusions(nn.Module):
    """Every way in which version 1 named a range."""

    def __init__(self):
        super().__init__()
        self.conv, self.dense, self.last = nn.Conv1d(2, 4, 3), nn.Linear(4, 4), nn.Linear(4, 4)
        self.folded, self.alone, self.after_clamp = (nn.BatchNorm1d(4) for _ in range(3))
        self.lstm, self.in_float = nn.LSTM(4, 4), nn.ReLU()

    def forward(self, x):
        x = self.folded(self.conv(x)).relu().clamp(-1, 2.5)
        shared = self.after_clamp(self.alone(x).clamp(max=1)).mT
        y = self.dense(shared)
        for _ in range(3):
            y = (y + shared).relu()
        ratio = (y / (y.relu() + 1)).clamp(max=0.6)
        return self.in_float(self.last(ratio)), self.lstm(y)[0]


FUSIONS = qat.Config(
    rules=[qat.Rule("in_float", quantize=False), qat.Rule("dense", activations="int16")],
    recurrent_lowering="unrolled",
)


class Listener(nn.Module):
    """Raw samples in, a folded gain, masked attention, a state, and a part outside the file."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 8, 3, padding=1), nn.BatchNorm1d(8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
        self.dense, self.gain = nn.Linear(8, 8), nn.Parameter(torch.rand(8) + 0.5)
        self.gru, self.head = nn.GRU(8, 8, batch_first=True), nn.Linear(8, 3)
        self.after = nn.Softmax(-1)

    def forward(self, samples, padding, state):
        x = self.norm(self.conv((samples - 128) / 64)).relu().mT
        x = self.dense(self.encoder(x, src_key_padding_mask=padding)) * self.gain
        y, state = self.gru(x, state)
        return self.after(self.head(y[:, -1])), state
