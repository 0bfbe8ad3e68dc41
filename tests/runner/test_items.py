import json
import sys
import types

import pytest
import torch
from torch import nn

from qat.cli import main
from qat.runner import running
from tests.helpers import Net

X, LABELS = torch.randn(300, 4, generator=torch.Generator().manual_seed(0)), torch.arange(300) % 3
X += 3 * torch.eye(4)[LABELS]


def spoiled(values, value):
    return [*values[:270], value, *values[271:]]


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(x=X, labels=LABELS, split=None, model=lambda: nn.Linear(4, 3)):
        good, given = (list(zip(*data, strict=True)) for data in ((X, LABELS), (x, labels)))
        splits = {s: given if split in (s, None) else good for s in ("train", "validation", "test")}
        own = types.SimpleNamespace(model=model, data=lambda _: splits)
        monkeypatch.setitem(sys.modules, "own", own)
        return main(["run", "own.yaml"])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(running, "report", lambda *_, **__: None)
    (tmp_path / "own.yaml").write_text(
        "model: own:model\ndata: own:data\nfloat: {epochs: 2, lr: 0.3}\nqat: {epochs: 1}"
    )
    return run


@pytest.mark.parametrize(
    ("x", "labels"),
    [
        (X.double(), LABELS.int()),
        (X.double().numpy(), LABELS.byte().numpy()),
        (X.tolist(), LABELS.double()[:, None]),
        (X, torch.eye(3)[LABELS]),
        (X, torch.eye(3)[LABELS].long().tolist()),
    ],
    ids=["float64 and int32", "numpy", "lists and a column", "one-hot", "one-hot lists"],
)
def test_other_forms_of_the_same_data_score_the_same(x, labels, run, tmp_path):
    def accuracy(*data):
        assert run(*data) == 0
        return json.loads((tmp_path / "runs/own/results.json").read_text())["file_accuracy"]

    assert accuracy(x, labels) == accuracy() > 0.9


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"labels": LABELS + 1}, "item 2 of the train split: the label is 3, and the model's"),
        ({"labels": LABELS + 1, "split": "test"}, "count from 1"),
        ({"labels": LABELS - 1}, "the label is -1"),
        ({"labels": LABELS / 2}, "the label is 0.5"),
        ({"labels": ["cat"] * 300}, "not a str"),
        ({"labels": torch.ones(300, 3)}, "must be one-hot"),
        ({"labels": torch.eye(4)[LABELS]}, "the label has shape [4]"),
        ({"labels": spoiled(LABELS.tolist(), None)}, "item 270 of the train split: each label"),
        ({"labels": spoiled(LABELS.float(), torch.tensor(torch.nan))}, "label holds NaN"),
        ({"x": spoiled(X, X[0] * torch.nan)}, "item 270 of the train split: the input holds NaN"),
        ({"x": spoiled(X, X[0] / 0), "split": "validation"}, "item 270 of the validation split"),
        ({"x": X.double() * 1e300}, "NaN or infinity"),
        ({"x": spoiled(X, X[0, :3])}, "item 270 of the train split: each input"),
        ({"x": X.byte()}, "dtype"),
        ({"model": lambda: Net(lambda m, x: (m.a(x),), a=nn.Linear(4, 3))}, "must return logits"),
    ],
)
def test_bad_data_is_one_line_before_any_training(data, message, run, tmp_path, capsys):
    assert run(**data) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "runs").exists()


def test_a_model_that_starts_with_nan_is_not_blamed_on_the_learning_rate(run, capsys):
    def model():
        layer = nn.Linear(4, 3)
        layer.register_forward_hook(lambda m, _, y: y * torch.nan if m.training else y)
        return layer

    assert run(model=model) == 1
    assert "before the first step" in capsys.readouterr().err


def test_a_mismatch_fails_the_command(run, monkeypatch, capsys):
    monkeypatch.setattr(running, "verify", lambda *_: types.SimpleNamespace(mismatches=7))
    assert run() == 1
    assert "differs from eval() in 7 elements" in capsys.readouterr().err.splitlines()[-1]
