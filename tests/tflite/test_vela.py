import pytest
import torch
from torch import nn

import qat
from qat.tflite import vela
from qat.tflite.isolated import RuntimeFailure, RuntimeTimeout
from tests.helpers import calibrated, exported, images, small_cnn

pytestmark = pytest.mark.skipif(not vela.is_installed(), reason="needs ethos-u-vela")


def test_a_larger_image_takes_more_cycles_and_memory():
    model = calibrated(nn.Conv2d(3, 8, 3), images(), config=qat.Config(target="micro"))
    small, large = (vela.estimate(exported(model, torch.zeros(1, 3, n, n))) for n in (8, 64))
    assert (small.cpu_ops, small.npu_parts) == ({}, 1)
    assert 0 < 10 * small.cycles < large.cycles
    assert small.sram_bytes < 62 * 62 * 8 <= large.sram_bytes


def test_a_float_layer_stays_on_the_cpu():
    config = qat.Config(target="micro", rules=[qat.Rule("5", quantize=False)])
    found = vela.estimate(exported(calibrated(small_cnn(), images(), config=config)))
    assert found.cpu_ops["FULLY_CONNECTED"] == 1
    assert "CONV_2D" not in found.cpu_ops


def test_a_refusal_and_a_timeout_are_errors_of_one_line():
    with pytest.raises(RuntimeFailure, match=r"\AVela cannot compile the file: .+") as caught:
        vela.estimate(b"\x10\0\0\0TFL3" + bytes(range(100)))
    assert "\n" not in str(caught.value)
    with pytest.raises(RuntimeTimeout, match=r"stopped after 0\.001 s"):
        vela.estimate(b"", timeout=0.001)
