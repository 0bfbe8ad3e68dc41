import pytest
import torch
from torch import nn

import qat
from tests.helpers import check_model, on_int8_levels, op_counts


@pytest.mark.parametrize("size", [0.1, 0.5, 1.5, 4, 12])
@pytest.mark.parametrize(
    ("layer", "target"), [(nn.Hardswish, "xnnpack"), (nn.GELU, "micro"), (nn.GELU, "portable")]
)
def test_a_gated_activation_is_near_float(layer, target, size):
    x = on_int8_levels(size * torch.randn(32, 64))
    content = check_model(layer(), x, config=qat.Config(target=target), steps=1.6)
    assert op_counts(content).keys() <= {"ADD", "MUL", "LOGISTIC"}


def test_a_result_far_finer_than_its_input_is_a_table():
    x = on_int8_levels(-3 * torch.rand(32, 64))
    assert op_counts(check_model(nn.GELU(), x, config=qat.Config(target="micro"), steps=1))[
        "GATHER"
    ]
