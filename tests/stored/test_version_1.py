"""What earlier releases stored. Add a folder for each new version, and never write one again."""

import dataclasses
import json
import pickle
from pathlib import Path

import pytest
import torch

import qat
from qat.cli import main
from qat.files import read_yaml
from qat.runner.recipe import load_recipe
from qat.targets import TARGETS
from qat.targets.litert import LITERT
from qat.tflite.reader import parse
from tests.helpers import assert_exact, exported, snr_db, stored_entries, trained
from tests.stored.model import FUSIONS, Fusions, Stored

FOLDER = Path(__file__).with_name("version_1")


def load(name, weights_only=True):
    return torch.load(FOLDER / name, weights_only=weights_only)


def from_the_checkpoint():
    model = qat.prepare(
        Stored(), load("calls.pt")["input"], qat.Config.from_yaml(FOLDER / "config.yaml")
    )
    model.load_state_dict(load("checkpoint.pt"))
    return model


def assert_holds_every_value(model, stored):
    """Ranges and learned scales have new names, so they are compared as sets of values."""
    state = model.state_dict()
    for key in [key for key in stored if not key.startswith("_qat.") or key == "_qat.frozen"]:
        assert state[key].equal(stored[key])
    for kind in "ranges", "learned":
        old = [x.tolist() for key, x in stored.items() if key.startswith(f"_qat.{kind}.")]
        new = stored_entries(state, kind)
        assert not [name for name in new if "version 1" in name]
        assert sorted(x.tolist() for x in new.values() if x.dim() == 0 or x[2]) == sorted(old)


@pytest.fixture
def _unmoved_scales(monkeypatch):
    """With version 1's lowering, the same ranges must give the same bits."""
    monkeypatch.setitem(TARGETS, "reference", LITERT)
    monkeypatch.setattr("qat.execute.modes.export.faults_to_avoid", lambda _: [])


@pytest.mark.parametrize("restore", [from_the_checkpoint, lambda: load("model.pt", False)])
def test_todays_lowering_stays_within_quantization_noise_and_needs_no_calibration(restore):
    model, calls = restore().eval(), load("calls.pt")
    assert snr_db(model(calls["input"]), calls["output"]) > 35
    assert_exact(model, calls["input"])


@pytest.mark.usefixtures("_unmoved_scales")
@pytest.mark.parametrize("restore", [from_the_checkpoint, lambda: load("model.pt", False)])
def test_a_stored_model_gives_its_outputs_and_trains_on(restore):
    model, calls = restore().eval(), load("calls.pt")
    assert model(calls["input"]).equal(calls["output"])
    assert_holds_every_value(model, load("checkpoint.pt"))
    assert_exact(trained(model, calls["input"]), calls["input"])


@pytest.mark.usefixtures("_unmoved_scales")
@pytest.mark.filterwarnings("error::qat.QatWarning")
@pytest.mark.parametrize("way", ["with an example", "with none", "saved again", "pickled again"])
def test_the_ranges_of_every_fusion_find_their_tensors(way):
    stored = load("fusions.pt")
    model = qat.prepare(Fusions(), stored["input"] if way == "with an example" else None, FUSIONS)
    model.load_state_dict(stored["checkpoint"])
    if way == "saved again":
        state, model = model.state_dict(), qat.prepare(Fusions(), config=FUSIONS)
        model.load_state_dict(state)
    model = pickle.loads(pickle.dumps(model)) if way == "pickled again" else model
    torch.testing.assert_close(model.eval()(stored["input"]), stored["output"], rtol=0, atol=0)
    assert_holds_every_value(model, stored["checkpoint"])
    ours, old = exported(model, stored["input"][:1]), stored["file"].numpy().tobytes()
    assert set(parse(ours).constants.values()) == set(parse(old).constants.values())


@pytest.mark.parametrize("restore", [from_the_checkpoint, lambda: load("model.pt", False)])
def test_learned_scales_keep_the_order_that_a_stored_optimizer_state_has(restore):
    stored = [x for key, x in load("checkpoint.pt").items() if key.startswith("_qat.learned.")]
    assert restore()._qat_steps.equal(torch.stack(stored))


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
