"""`qat run` when it is stopped, and under `torchrun`."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from qat.cli import main
from qat.errors import QatError
from qat.runner.ranks import Ranks
from qat.runner.recipe import Recipe
from qat.runner.tasks import make_loaders
from tests.helpers import stored_entries
from tests.ranks import LOOPBACK

# STOP is the training step at which the first rank is killed, or interrupted if it is negative.
CODE = """
import atexit, os, pathlib, random, signal
import numpy, torch
from torch import nn

if "RANK" in os.environ:
    threads = pathlib.Path("/proc/self/task").glob("*/comm")
    atexit.register(lambda: print("at exit:", *(name.read_text() for name in threads)))

class Model(nn.Sequential):
    steps = 0

    def forward(self, x):
        self.steps += self.training
        stop = int(os.environ.get("STOP", 1000))
        if self.steps == -stop:
            raise KeyboardInterrupt
        if self.steps == stop and os.environ.get("RANK", "0") == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x)

def model():
    return Model(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 2))

def with_an_offset():
    layers = nn.Linear(2, 8), nn.LayerNorm(8), nn.Linear(8, 2)
    layers[0].bias.data[0], layers[2].weight.data[:, 0] = 90, 0
    return Model(*layers)

class Augmented(list):
    def __getitem__(self, index):
        x, label = super().__getitem__(index)
        return x + 0.1 * (torch.randn(2) + random.random() + numpy.random.rand()), label

def data(_):
    rows = int(os.environ.get("ROWS", 32))
    x = torch.randn(rows, 2) + torch.randn(rows, 1).sign() * float(os.environ.get("GAP", 4))
    items = [(row, int(row[0] > 0)) for row in x]
    return {"train": Augmented(items), "validation": items, "test": items}
"""
RUN = ["run", "points.yaml", "--out"]  # four steps an epoch: twelve in float, then twelve more
TUNED = ["model=points:with_an_offset", "float.lr=0.001", "qat.tune=true", "qat.tune_snr_db=90"]


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("points.py").write_text(CODE)
    Path("points.yaml").write_text(
        "model: points:model\ndata: points:data\nbatch_size: 8\ndevice: cpu\n"
        "float: {epochs: 3, lr: 0.05}\nqat: {delay_epochs: 1, distillation: 0.5}"
    )
    yield
    sys.modules.pop("points", None)


def launch(*command, **environment):
    return subprocess.run(
        [sys.executable, "-m", *command],
        env={**os.environ, **LOOPBACK, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )


def interrupt(step, out="out", *overrides):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOP", str(-step))
        assert main([*RUN, out, *overrides]) == 130


def left_in(folder):
    assert not Path(folder, "progress.pt").exists()
    return [Path(folder, name).read_bytes() for name in ("model.tflite", "results.json")]


@pytest.mark.parametrize(
    ("step", "place"), [(6, "float epoch 1"), (13, "float epoch 3"), (22, "qat epoch 2")]
)
def test_an_interrupted_run_goes_on_to_the_same_result(step, place, capsys):
    interrupt(step)
    assert main([*RUN, "out"]) == 0
    assert f"resuming after {place}" in capsys.readouterr().err
    assert main([*RUN, "whole"]) == 0
    assert left_in("out") == left_in("whole")


def test_a_run_that_tunes_widens_only_if_asked_and_resumes_with_its_choices(capsys):
    def state_at(step, out, *overrides):
        interrupt(step, out, *overrides)
        return torch.load(Path(out, "progress.pt"))["parts"]["model"]

    assert stored_entries(state_at(18, "out", *TUNED), "tuned")
    resumed = state_at(6, "out", *TUNED)
    assert "resuming after qat epoch 1" in capsys.readouterr().err
    torch.testing.assert_close(resumed, state_at(22, "whole", *TUNED), rtol=0, atol=0)
    assert not stored_entries(state_at(18, "out", *TUNED[:-1]), "tuned")
    assert re.search("starting again.*; tuned: ", capsys.readouterr().err, re.DOTALL)


def test_a_killed_run_goes_on_to_the_same_result(capsys):
    assert launch("qat", *RUN, "out", STOP="18").returncode == -signal.SIGKILL
    assert torch.load("out/progress.pt", weights_only=True)["phase"] == "qat"
    assert main([*RUN, "whole"]) == 0
    assert main([*RUN, "out"]) == 0
    assert "resuming after qat epoch 1" in capsys.readouterr().err
    assert left_in("out") == left_in("whole")


@pytest.mark.parametrize(("overrides", "gap"), [(["qat.lr=0.001"], "4"), ([], "5")])
def test_another_recipe_or_other_data_starts_again(overrides, gap, monkeypatch, capsys):
    interrupt(18)
    monkeypatch.setenv("GAP", gap)
    assert main([*RUN, "out", *overrides]) == 0
    assert "starting again" in capsys.readouterr().err
    assert main([*RUN, "whole", *overrides]) == 0
    assert left_in("out") == left_in("whole")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-99]), "Delete it to start again"),
        (lambda path: torch.save([1], path), "Delete it to start again"),
        (lambda path: torch.save({"version": 2}, path), "has version 2"),
    ],
)
def test_progress_that_cannot_be_read_is_refused_and_kept(damage, message, capsys):
    interrupt(6)
    damage(path := Path("out/progress.pt"))
    content = path.read_bytes()
    assert main([*RUN, "out"]) == 1
    assert message in capsys.readouterr().err
    assert path.read_bytes() == content


def torchrun(out, *overrides, **environment):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = "-m", "--", "qat", *RUN, out, *overrides
    return launch("torch.distributed.run", *options, *command, **environment)


@pytest.mark.ranks
def test_torchrun_reports_once_and_resumes_after_a_kill():
    whole = torchrun("whole")
    assert whole.returncode == 0, whole.stderr
    assert whole.stdout.count("file_accuracy") == 1
    assert whole.stdout.count("at exit:") == 2
    assert "gloo" not in whole.stdout  # a thread that is left may abort its process
    assert len(list(Path("whole/logs").iterdir())) == 1
    results = json.loads(Path("whole/results.json").read_text())
    assert (results["file_accuracy"], results["mismatches"]) == (1, 0)

    assert torchrun("out", STOP="18").returncode != 0
    assert torchrun("out").stderr.count("resuming after qat epoch 1") == 1
    assert left_in("out") == left_in("whole")


@pytest.mark.ranks
def test_the_first_rank_tunes_for_all(monkeypatch):
    monkeypatch.setenv("ROWS", "64")  # `tune` does not trust the ranges of half as many a rank
    run = torchrun("out", *TUNED)
    assert run.returncode == 0, run.stderr
    assert run.stderr.count("; tuned: ") == 1
    assert stored_entries(torch.load("out/checkpoint.pt"), "tuned")


@pytest.mark.parametrize("task", ["classification", "language_model"])
def test_ranks_split_each_batch_between_them(task):
    items = [(torch.tensor([index]), torch.tensor([0])) for index in range(24)]
    splits, recipe = {"train": items, "test": items}, Recipe(task=task, batch_size=8)
    first, second = (
        torch.stack([x[:, 0] for x, _ in make_loaders(splits, recipe, ranks).train])
        for ranks in (Ranks(torch.device("cpu"), own, 2) for own in (0, 1))
    )
    assert first.shape == second.shape == (3, 4)
    assert sorted(torch.cat([first, second]).flatten().tolist()) == list(range(24))
    if task == "language_model":
        assert (first.diff(dim=0) == 1).all()
    with pytest.raises(QatError, match="fewer training items"):
        make_loaders(splits, recipe, Ranks(torch.device("cpu"), 0, 25))
