"""Checkpoints of versions 2 and 3, with the config, recipe and `progress.pt` of their release."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch

import qat
from qat.cli import main
from qat.files import read_yaml
from qat.runner.recipe import load_recipe
from tests.helpers import snr_db
from tests.stored.model import Listener
from tests.stored.test_version_1 import holds

FOLDER = Path(__file__).with_name("version_3")


def load(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=name != "model")


@pytest.mark.filterwarnings("error::qat.QatWarning")
@pytest.mark.parametrize(("name", "version"), [("trained", 2), ("tuned", 3), ("model", 3)])
def test_every_value_loads_and_the_file_is_exact_with_no_calibration(name, version, tmp_path):
    calls, stage = load("calls"), "tuned" if name == "model" else name
    stored, inputs = load(stage), calls["inputs"]
    assert stored.pop("_qat.version") == version
    del stored["_qat.config"]  # which may gain fields; loading warns if it differs
    if name == "model":
        model = load(name)
    else:
        model = qat.prepare(Listener(), config=qat.Config.from_yaml(FOLDER / "config.yaml"))
        model.load_state_dict(load(name))
    state = model.state_dict()
    torch.testing.assert_close({key: state[key] for key in stored}, stored, rtol=0, atol=0)

    with torch.no_grad():
        assert min(map(snr_db, model.eval()(*inputs), calls[stage])) > 35
    path = qat.export(model, tmp_path / "model.tflite", inputs).path
    report = qat.verify(model, path, [inputs])
    assert (report.mismatches, report.elements > 0) == (0, True)


def test_every_key_of_a_config_and_a_recipe_keeps_its_value():
    config = {"version": 1, **dataclasses.asdict(qat.Config.from_yaml(FOLDER / "config.yaml"))}
    assert holds(config, read_yaml(FOLDER / "config.yaml"))
    path = FOLDER / "recipe.yaml"
    assert holds(dataclasses.asdict(load_recipe(path)), read_yaml(path))


def test_a_stopped_run_goes_on(tmp_path, capsys):
    shutil.copy(FOLDER / "progress.pt", tmp_path)
    assert main(["run", str(FOLDER / "recipe.yaml"), "--out", str(tmp_path)]) == 0
    assert "resuming after qat epoch 1" in capsys.readouterr().err
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["mismatches"] == 0
    assert results["file_accuracy"] > 0.8
