import contextlib
import importlib.metadata
import io
import json
import os
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import qat
from qat.cli import main
from qat_recipes.digits import load
from qat_recipes.models import digits_cnn
from tests.helpers import calibrated, exported, images, op_counts, small_cnn

OWN_CODE = """
import torch

def model(width):
    return torch.nn.Sequential(
        torch.nn.Linear(2, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 2)
    )

def data(folder):
    x = torch.load(folder / "points.pt")
    return dict.fromkeys(["train", "test"], [(row, int(row[0] > 0)) for row in x])

def unsized(folder):
    return {"train": iter([]), "test": iter([])}

def unlabelled(folder):
    return dict.fromkeys(["train", "test"], torch.ones(4, 2))
"""


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("project").mkdir()
    Path("project/own_code.py").write_text(OWN_CODE)
    Path("project/own.yaml").write_text(
        "model: own_code:model\nmodel_args: {width: 8}\ndata: own_code.data\n"
        "batch_size: 16\nfloat: {lr: 0.05}"
    )
    torch.save(torch.randn(33, 2) + torch.randn(33, 1).sign() * 4, "project/points.pt")
    yield
    sys.modules.pop("own_code", None)


def test_run_trains_exports_verifies_and_logs(capsys):
    assert main(["run", "digits", "float.epochs=2", "--out", "out", "qat.epochs=2"]) == 0
    results, printed = json.loads(Path("out/results.json").read_text()), capsys.readouterr()
    assert list(results) == [
        "float_accuracy",
        "qat_accuracy",
        "file_accuracy",
        "mismatches",
        "bytes",
        "train_eval_gap",
    ]
    assert 0.9 < results["float_accuracy"] <= 1
    assert 0.9 < results["file_accuracy"] == results["qat_accuracy"] <= 1
    assert (results["mismatches"], results["bytes"]) == (0, Path("out/model.tflite").stat().st_size)
    table = dict(line.split() for line in printed.out.splitlines()[-7:-1])
    assert {key: float(x) for key, x in table.items()} == {
        key: round(x, 4) for key, x in results.items()
    }
    assert "float: 100%" in printed.err
    assert "qat: 100%" in printed.err

    logs = EventAccumulator("out/logs").Reload()
    for tag in "float/loss", "qat/loss", "qat/validation_accuracy":
        assert [event.step for event in logs.Scalars(tag)] == [1, 2]
    model = qat.prepare(digits_cnn(), config=qat.Config(target="portable"))
    model.load_state_dict(torch.load("out/checkpoint.pt"))
    assert exported(model, load(None)["test"][:1][0]) == Path("out/model.tflite").read_bytes()


@pytest.mark.parametrize(
    "rules", ["[]", "[{match: 0, quantize: false}, {match: 1, quantize: false}]"]
)
def test_a_recipe_names_the_users_own_model_and_data(rules):
    command = ["run", "project/own.yaml", "--data", "project", f"quantization.rules={rules}"]
    assert main(command) == 0
    assert json.loads(Path("runs/own/results.json").read_text())["file_accuracy"] == 1
    content = Path("runs/own/model.tflite").read_bytes()
    assert ("QUANTIZE" in op_counts(content)) == (rules != "[]")


def test_a_second_run_gives_the_same_file():
    for out in "ab":
        assert main(["run", "project/own.yaml", "--data", "project", "--out", out]) == 0
    assert Path("a/model.tflite").read_bytes() == Path("b/model.tflite").read_bytes()


def test_a_diverging_run_stops(capsys):
    assert main(["run", "project/own.yaml", "--data", "project", "float.lr=1e30"]) == 1
    assert capsys.readouterr().err.endswith(
        "Lower float.lr. See exact-qat's docs/troubleshooting.md#nan-or-infinity\n"
    )
    assert not Path("runs/own/model.tflite").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run digts", "Did you mean 'digits'"),
        ("run absent.yaml", "cannot read absent.yaml"),
        ("run kws_dscnn", "needs --data"),
        ("run kws_dscnn --data absent", "the data folder absent does not exist"),
        ("run kws_dscnn --data project/points.pt", "is a file"),
        ("run digits --data project", "leave out --data"),
        ("run digits --out project/points.pt", "cannot write to project/points.pt"),
        ("run digits quantization.wieghts=int8", "Did you mean 'weights'"),
        ("run digits quantization.rules=[{'match':'head'}]", "matches nothing"),
        ("run digits seed=[", "not valid YAML"),
        ("run digits device=abacus", "cannot use device 'abacus'"),
        ("run digits model_args.depth=2", "model_args do not fit"),
        ("run digits model=os:getcwd", "must return a torch.nn.Module"),
        ("run digits model=torch.nn:Flatten", "no parameters"),
        ("run project/own.yaml data=own_code:unsized", "'train' and 'test' datasets"),
        ("run project/own.yaml data=own_code:unlabelled", "(input, label)"),
        ("inspect absent.tflite", "No such file"),
        ("bench absent.tflite", "No such file"),
        ("bench project", "Is a directory"),
        ("inspect project/own.yaml", "not a TFLite file"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(command, message, capsys):
    assert main(command.split()) == 1
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert line.startswith("qat: error: ")
    assert message in line
    assert not printed.out
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "command",
    ["", "run digits --date x", "recipes extra", "bench a --threads 0", "bench a --timeout nan"],
)
def test_bad_arguments_show_the_usage(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert "usage: qat" in capsys.readouterr().err


def test_a_truncated_file_ends_the_process_with_one_line():
    Path("cut.tflite").write_bytes(exported(calibrated(small_cnn(), images()))[:-40])
    command = [sys.executable, "-m", "qat", "inspect", "cut.tflite"]
    process = subprocess.run(command, capture_output=True, text=True)
    (line,) = process.stderr.splitlines()
    assert (process.returncode, "cut.tflite is truncated" in line) == (1, True)


def test_inspect_escapes_names_that_the_terminal_cannot_show(monkeypatch):
    model = torch.nn.Sequential(OrderedDict(tête=torch.nn.Linear(2, 2)))
    qat.export(calibrated(model, torch.randn(4, 2)), "model.tflite")
    terminal = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(terminal, "ascii"))
    assert main(["inspect", "model.tflite"]) == 0
    assert rb"t\xeate" in terminal.getvalue()


def test_a_closed_pipe_ends_quietly(capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert main(["recipes"]) == 1
    assert not capsys.readouterr().err


def test_the_version_is_the_installed_one(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"exact-qat {importlib.metadata.version('exact-qat')}\n"


def test_recipes_lists_the_built_in_ones(capsys):
    assert main(["recipes"]) == 0
    names = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert {"digits", "kws_dscnn"} <= names


def test_inspect_lists_ops_types_scales_and_bytes(capsys):
    report = qat.export(calibrated(small_cnn(), images()), "model.tflite")
    assert main(["inspect", "model.tflite"]) == 0
    lines = capsys.readouterr().out.splitlines()
    dense = [line.split() for line in lines if line.startswith("CONV_2D")][-1]
    scale, zero = f"{report.outputs[0].scale:.6g}", str(report.outputs[0].zero_point)
    assert dense[1:5] == ["int8[1,1,1,5]", scale, zero, "int8[5,1,1,128]"]
    assert dense[-2:] == ["660", "5/conv_2d"]
    assert lines[-1].startswith(f"{report.bytes:,} bytes")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("kws_ref_model", "4 DEPTHWISE_CONV_2D"),
        ("kws_ref_model", "53,936 bytes"),
        ("trained_lstm_int8", "1 UNIDIRECTIONAL_SEQUENCE_LSTM"),
    ],
)
def test_inspect_reads_other_converters_files(name, text, real_data, capsys):
    assert main(["inspect", str(real_data(f"tflite/{name}.tflite"))]) == 0
    assert text in capsys.readouterr().out
