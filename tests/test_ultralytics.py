"""Ultralytics' trainer on YOLO. It is under the AGPL, so no extra installs it."""

import copy
import importlib.util

import numpy as np
import pytest
import torch
from PIL import Image

import qat
from tests.helpers import assert_exact
from tests.test_trainers import decibels, in_float

pytestmark = pytest.mark.filterwarnings("ignore", "error::qat.QatWarning")

# Each kind of block in YOLOv8, at two scales.
MODEL = """
nc: 2
backbone:
  - [-1, 1, Conv, [8, 3, 2]]
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, C2f, [16, True]]
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, SPPF, [16, 5]]
head:
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, 3], 1, Concat, [1]]
  - [[7, 5], 1, Detect, [nc]]
"""


@pytest.fixture
def ultralytics(tmp_path, monkeypatch):
    if importlib.util.find_spec("ultralytics") is None:
        pytest.skip("needs ultralytics")
    monkeypatch.chdir(tmp_path)
    for name, value in ("OFFLINE", "1"), ("AUTOINSTALL", "0"), ("CONFIG_DIR", str(tmp_path)):
        monkeypatch.setenv(f"YOLO_{name}", value)
    threads, module = torch.get_num_threads(), importlib.import_module("ultralytics")
    module.settings.update(sync=False, tensorboard=False)
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *_: None)  # it downloads one
    yield module
    torch.set_num_threads(threads)


def squares(folder):
    """Eight pictures of a red or a green square, as a data set and as a batch."""
    pictures = np.random.default_rng(0).integers(0, 60, (8, 64, 64, 3), np.uint8)
    for kind in "images", "labels":
        (folder / kind).mkdir()
    for i, picture in enumerate(pictures):
        start = 4 + 4 * i
        picture[start : start + 24, 20:44, i % 2] = 255
        Image.fromarray(picture).save(folder / f"images/{i}.png")
        (folder / f"labels/{i}.txt").write_text(f"{i % 2} 0.5 {(start + 12) / 64} 0.375 0.375")
    (folder / "data.yaml").write_text(f"path: {folder}\ntrain: images\nval: images\nnames: [a, b]")
    return torch.from_numpy(pictures).permute(0, 3, 1, 2) / 255


def test_yolo_trains_validates_in_integers_and_exports(ultralytics, tmp_path):
    """A validation in float, even the last one with its batch norms folded, would warn."""
    x = squares(tmp_path)
    (tmp_path / "tiny.yaml").write_text(MODEL)
    yolo = ultralytics.YOLO("tiny.yaml", task="detect")
    twin = copy.deepcopy(yolo.model)
    config = qat.Config(rules=[qat.Rule("model.8", activations="int16")])

    class Trainer(ultralytics.models.yolo.detect.DetectionTrainer):
        def get_model(self, *args, **kwargs):
            model = super().get_model(*args, **kwargs)
            for norm in (m for m in model.modules() if isinstance(m, torch.nn.BatchNorm2d)):
                norm.momentum = None  # so that a few steps give sound statistics
            for branch in model.model[8].cv3:
                torch.nn.init.zeros_(branch[-1].bias)  # and scores that are not all near zero
            return qat.prepare(model, config=config)

    yolo.train(
        Trainer,
        **{"data": "data.yaml", "epochs": 2, "imgsz": 64, "batch": 8, "nbs": 8, "device": "cpu"},
        **{"workers": 0, "amp": False, "plots": False, "project": tmp_path / "runs"},
        **dict.fromkeys(["mosaic", "translate", "scale", "hsv_h", "hsv_s", "hsv_v"], 0),
        warmup_epochs=0,
    )
    report = qat.export(yolo.trainer.ema.ema, "average.tflite", x[:1], outputs={0: "boxes"})
    assert ([output.name for output in report.outputs], report.mismatches) == (["boxes"], 0)
    best = yolo.model  # as read from best.pt
    assert_exact(best, x)
    with torch.no_grad():
        actual, expected = best(x)[0], in_float(best, twin)(x)[0]
    assert decibels(actual[:, :4], expected[:, :4]) > 30  # boxes
    assert decibels(actual[:, 4:], expected[:, 4:]) > 25  # scores
