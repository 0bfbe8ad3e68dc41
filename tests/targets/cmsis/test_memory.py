import re

import pytest
import torch
from torch import nn

import qat
from qat_recipes.models import RecurrentSpotter, ds_cnn
from tests.helpers import calibrated

pytest.importorskip("tflite_micro", reason="there is no wheel for this platform")

FUSED = {"target": "micro", "recurrent_lowering": "fused"}
# The model, its input's shape, its config, and the most that it used under qemu on M4 or M55.
CASES = {
    "DS-CNN": (ds_cnn, (1, 1, 49, 10), {"target": "micro"}, 27_524),
    "portable DS-CNN": (ds_cnn, (1, 1, 49, 10), {"target": "portable"}, 28_164),
    "LSTM": (RecurrentSpotter, (1, 1, 49, 10), FUSED, 14_148),
    "depthwise": (lambda: nn.Conv2d(4, 4, 5, groups=4), (1, 4, 6, 6), {"target": "micro"}, 13_140),
    "16x8": (lambda: nn.Conv2d(64, 2, 3), (1, 64, 3, 3), {**FUSED, "activations": "int16"}, 6_388),
    "transposed": (
        lambda: nn.ConvTranspose2d(32, 8, 4, 2),
        (1, 32, 2, 2),
        {"target": "micro"},
        7_188,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_headers_arena_has_room_for_scratch_space(name, tmp_path):
    make, shape, options, used = CASES[name]
    model = calibrated(make(), torch.randn(shape), config=qat.Config(**options))
    report = qat.export(model, tmp_path / "m.h", check=False)
    stated = int(re.search(r"m_arena_size = (\d+)", (tmp_path / "m.h").read_text())[1])
    assert stated == report.device_arena_bytes
    assert used <= stated <= 1.5 * used
