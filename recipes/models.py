"""Plain PyTorch models. Nothing in them knows about quantization."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat_recipes.audio_features import BANDS, HOP, WINDOW, mel_filters

State = tuple[Tensor, Tensor]


def _conv_block(convolution: nn.Conv2d) -> nn.Sequential:
    norm = nn.BatchNorm2d(convolution.out_channels)
    return nn.Sequential(OrderedDict(conv=convolution, norm=norm, relu=nn.ReLU(inplace=True)))


def digits_cnn(width: int = 16) -> nn.Module:
    """For 8x8 images."""
    return nn.Sequential(
        OrderedDict(
            block1=_conv_block(nn.Conv2d(1, width, 3, padding=1, bias=False)),
            block2=_conv_block(nn.Conv2d(width, 2 * width, 3, padding=1, bias=False)),
            pool=nn.MaxPool2d(2),
            flatten=nn.Flatten(),
            dropout=nn.Dropout(0.2),
            classifier=nn.Linear(2 * width * 4 * 4, 10),
        )
    )


def ds_cnn(classes: int = 10, width: int = 64, blocks: int = 4) -> nn.Module:
    """MLPerf Tiny's keyword spotter, for 49 frames of 10 coefficients. It returns logits."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        stem=_conv_block(nn.Conv2d(1, width, (10, 4), stride=2, padding=(5, 1), bias=False)),
        stem_dropout=nn.Dropout(0.2),
    )
    for index in range(1, blocks + 1):
        depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False)
        layers[f"depthwise{index}"] = _conv_block(depthwise)
        layers[f"pointwise{index}"] = _conv_block(nn.Conv2d(width, width, 1, bias=False))
    layers.update(
        dropout=nn.Dropout(0.4),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        classifier=nn.Linear(width, classes),
    )
    return nn.Sequential(layers)


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = _conv_block(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False))
        self.second = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.norm(self.second(self.first(x))) + self.shortcut(x)).relu()


def resnet8(channels: int = 1, classes: int = 10) -> nn.Module:
    """MLPerf Tiny's image classifier. It returns logits."""
    return nn.Sequential(
        OrderedDict(
            stem=_conv_block(nn.Conv2d(channels, 16, 3, padding=1, bias=False)),
            block1=ResidualBlock(16, 16, 1),
            block2=ResidualBlock(16, 32, 2),
            block3=ResidualBlock(32, 64, 2),
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            classifier=nn.Linear(64, classes),
        )
    )


class RecurrentSpotter(nn.Module):
    """Takes [batch, 1, frames, coefficients], and returns logits after the last frame."""

    def __init__(self, kind: str = "LSTM", width: int = 128, classes: int = 10) -> None:
        super().__init__()
        self.rnn = getattr(nn, kind)(10, width, batch_first=True)
        self.dropout = nn.Dropout(0.2)
        self.classifier = nn.Linear(width, classes)
        # An open forget or update gate carries the word through the silence after it.
        nn.init.constant_(self.rnn.bias_hh_l0[width : 2 * width], 2)

    def forward(self, features: Tensor) -> Tensor:
        outputs, _ = self.rnn(features.squeeze(1))
        return self.classifier(self.dropout(outputs[:, -1]))


class LogMel(nn.Module):
    """From [batch, samples] in int16 to [batch, bands, frames]. No frame looks ahead."""

    window: Tensor
    filters: Tensor

    def __init__(self, floor: float) -> None:
        super().__init__()
        self.floor = floor
        self.register_buffer("window", torch.hann_window(WINDOW), persistent=False)
        self.register_buffer("filters", mel_filters(), persistent=False)

    def forward(self, samples: Tensor) -> Tensor:
        x = F.pad(samples.float() / 32768, (WINDOW - HOP, 0))
        spectra = torch.stft(x, WINDOW, HOP, window=self.window, center=False, return_complex=True)
        return (self.filters.T @ spectra.abs().square() + self.floor).log()


def _causal_block(inputs: int, outputs: int, dilation: int) -> nn.Sequential:
    return nn.Sequential(
        OrderedDict(
            pad=nn.ZeroPad1d((2 * dilation, 0)),
            conv=nn.Conv1d(inputs, outputs, 3, dilation=dilation, bias=False),
            norm=nn.BatchNorm1d(outputs),
            relu=nn.ReLU(inplace=True),
        )
    )


class CausalSpotter(nn.Module):
    """Takes [batch, samples] in int16, and returns logits for the latest second."""

    def __init__(self, width: int = 48, floor: float = 1e-5, classes: int = 10) -> None:
        super().__init__()
        self.features, self.stem = LogMel(floor), _causal_block(BANDS, width, 1)
        self.blocks = nn.ModuleList(_causal_block(width, width, d) for d in (1, 2, 4, 8))
        self.pool = nn.Sequential(nn.ZeroPad1d((47, 0)), nn.MaxPool1d(48, stride=1))
        self.dropout = nn.Dropout(0.2)
        self.classifier = nn.Linear(width, classes)

    def forward(self, samples: Tensor) -> Tensor:
        x = self.stem(self.features(samples))
        for block in self.blocks:
            x = x + block(x)
        return self.classifier(self.dropout(self.pool(x)[..., -1]))


class CharacterModel(nn.Module):
    """Takes [batch, time] ASCII codes, and returns logits for each next one and the state."""

    def __init__(self, width: int = 128, layers: int = 2) -> None:
        super().__init__()
        self.embedding = nn.Embedding(128, 32)
        self.rnn = nn.LSTM(32, width, layers, batch_first=True)
        self.classifier = nn.Linear(width, 128)

    def forward(self, tokens: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        outputs, final = self.rnn(self.embedding(tokens), state)
        return self.classifier(outputs), final
