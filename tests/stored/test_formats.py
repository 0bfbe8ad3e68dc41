"""What earlier releases stored. Add a folder for each new version, and never write one again."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch

import qat
from qat.cli import main
from qat.files import read_yaml
from qat.runner.recipe import load_recipe
from tests.helpers import assert_exact, trained
from tests.stored.model import Stored

FOLDER = Path(__file__).with_name("version_1")


def load(name, weights_only=True):
    return torch.load(FOLDER / name, weights_only=weights_only)


def from_the_checkpoint():
    model = qat.prepare(
        Stored(), load("calls.pt")["input"], qat.Config.from_yaml(FOLDER / "config.yaml")
    )
    model.load_state_dict(load("checkpoint.pt"))
    return model


@pytest.mark.parametrize("restore", [from_the_checkpoint, lambda: load("model.pt", False)])
def test_a_stored_model_gives_its_outputs_and_trains_on(restore):
    model, calls = restore().eval(), load("calls.pt")
    assert model(calls["input"]).equal(calls["output"])
    torch.testing.assert_close(model.state_dict(), load("checkpoint.pt"), rtol=0, atol=0)
    assert_exact(trained(model, calls["input"]), calls["input"])


def holds(found, stored):
    if isinstance(stored, dict):
        return all(holds(found[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(holds, found, stored))
    return found == stored


def test_every_key_of_a_config_and_a_recipe_keeps_its_value(tmp_path):
    config = {"version": 1, **dataclasses.asdict(qat.Config.from_yaml(FOLDER / "config.yaml"))}
    assert holds(config, read_yaml(FOLDER / "config.yaml"))
    path = FOLDER / "recipe.yaml"
    assert holds(dataclasses.asdict(load_recipe(path)), read_yaml(path))
    assert main(["run", str(path), "--out", str(tmp_path)]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["mismatches"] == 0
    assert results["file_accuracy"] > 0.8
