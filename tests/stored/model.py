"""The model of the stored files. Pickles name it, so it must stay as it is."""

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
