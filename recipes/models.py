"""Plain PyTorch models. Nothing in them knows about quantization."""

from collections import OrderedDict

from torch import nn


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
