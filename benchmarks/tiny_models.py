"""Models for microcontrollers, untrained: BC-ResNet-1, and three of MLPerf Tiny's."""

import itertools

import torch.nn.functional as F
from torch import Tensor, nn


def _normed(convolution: nn.Conv2d) -> nn.Sequential:
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU())


class SubSpectralNorm(nn.Module):
    """A batch norm for each band of frequencies."""

    def __init__(self, channels: int, bands: int = 5) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels * bands)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x.reshape(len(x), self.norm.num_features, -1, x.shape[3])).view(x.shape)


class BroadcastedBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, dilation: int) -> None:
        super().__init__()
        self.is_transition = inputs != width
        self.frequency = nn.Sequential(
            *(_normed(nn.Conv2d(inputs, width, 1, bias=False)) if self.is_transition else ()),
            nn.Conv2d(width, width, (3, 1), (stride, 1), (1, 0), groups=width, bias=False),
            SubSpectralNorm(width),
        )
        self.time = nn.Sequential(
            nn.Conv2d(width, width, (1, 3), 1, (0, dilation), (1, dilation), width, bias=False),
            nn.BatchNorm2d(width),
            nn.SiLU(),
            nn.Conv2d(width, width, 1, bias=False),
            nn.Dropout2d(0.1),
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self.frequency(x)
        y = y + self.time(y.mean(2, keepdim=True))
        return F.relu(y if self.is_transition else x + y)


def bc_resnet() -> nn.Module:
    """BC-ResNet-1 of Kim and others (2021), for [batch, 1, 40 bands, frames]."""
    layers, inputs = [*_normed(nn.Conv2d(1, 16, 5, (2, 1), 2, bias=False))], 16
    for count, width, stride, dilation in (2, 8, 1, 1), (2, 12, 2, 2), (4, 16, 2, 4), (4, 20, 1, 8):
        layers.append(BroadcastedBlock(inputs, width, stride, dilation))
        layers += [BroadcastedBlock(width, width, 1, dilation) for _ in range(count - 1)]
        inputs = width
    return nn.Sequential(
        *layers,
        nn.Conv2d(20, 20, 5, padding=(0, 2), groups=20, bias=False),
        *_normed(nn.Conv2d(20, 32, 1, bias=False)),
        nn.AdaptiveAvgPool2d(1),
        nn.Conv2d(32, 12, 1),
        nn.Flatten(),
    )


def _classifier(window: int | tuple[int, int], classes: int) -> list[nn.Module]:
    return [nn.AvgPool2d(window), nn.Flatten(), nn.Linear(64, classes), nn.Softmax(1)]


def ds_cnn() -> nn.Module:
    """For keywords, on [batch, 1, 49, 10]. It pads as Keras does, more at the end."""
    layers = [nn.ZeroPad2d((1, 1, 4, 5)), *_normed(nn.Conv2d(1, 64, (10, 4), 2))]
    for _ in range(4):
        layers += _normed(nn.Conv2d(64, 64, 3, padding=1, groups=64))
        layers += _normed(nn.Conv2d(64, 64, 1))
    return nn.Sequential(*layers, *_classifier((25, 5), 12))


class Stack(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        stride = width // inputs
        self.body = nn.Sequential(
            nn.ZeroPad2d((0, 1, 0, 1) if stride > 1 else 1),
            *_normed(nn.Conv2d(inputs, width, 3, stride)),
            nn.Conv2d(width, width, 3, padding=1),
            nn.BatchNorm2d(width),
        )
        self.shortcut = nn.Conv2d(inputs, width, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


def resnet_8() -> nn.Module:
    """For images of [batch, 3, 32, 32]."""
    stacks = Stack(16, 16), Stack(16, 32), Stack(32, 64)
    return nn.Sequential(*_normed(nn.Conv2d(3, 16, 3, padding=1)), *stacks, *_classifier(8, 10))


def autoencoder() -> nn.Module:
    """For anomalies, on [batch, 640]."""
    layers: list[nn.Module] = []
    for inputs, width in itertools.pairwise([640, *[128] * 4, 8, *[128] * 4]):
        layers += [nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(128, 640))
