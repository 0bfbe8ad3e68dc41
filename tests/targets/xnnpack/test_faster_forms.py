import pytest
import torch
from torch import nn

import qat
from tests.helpers import check_model, op_counts


@pytest.mark.parametrize(
    ("channels", "options", "target", "code"),
    [
        (24, {"kernel_size": 7, "padding": 3}, "xnnpack", "CONV_2D"),
        (6, {"kernel_size": 6, "stride": 2, "dilation": (1, 2)}, "xnnpack", "CONV_2D"),
        (8, {"kernel_size": 7}, "xnnpack", "CONV_2D"),
        (8, {"kernel_size": 5}, "xnnpack", "DEPTHWISE_CONV_2D"),
        (5, {"kernel_size": 7}, "xnnpack", "DEPTHWISE_CONV_2D"),
        (8, {"kernel_size": 7}, "portable", "DEPTHWISE_CONV_2D"),
    ],
)
def test_a_large_depthwise_window_is_written_in_wider_groups(channels, options, target, code):
    model = nn.Sequential(nn.Conv2d(channels, channels, groups=channels, **options), nn.ReLU())
    x = torch.randn(2, channels, 12, 12)
    assert op_counts(check_model(model, x, config=qat.Config(target=target), steps=4))[code] == 1
