"""`verify(python=...)`, on scripts that start this Python with other packages."""

import sys

import pytest
import torch
from torch import nn

import qat
from tests.helpers import calibrated

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the Pythons are shell scripts")


@pytest.fixture
def exported(tmp_path):
    x = torch.randn(8, 4)
    model = calibrated(nn.Linear(4, 3), x)
    return model, qat.export(model, tmp_path / "m.tflite", check=False).path, [x]


def python_after(code, folder):
    """A Python that runs `code` as it starts."""
    (folder / "sitecustomize.py").write_text(code)
    path = folder / "python"
    path.write_text(f'#!/bin/sh\nPYTHONPATH="{folder}" exec "{sys.executable}" "$@"\n')
    path.chmod(0o755)
    return path


def test_the_file_runs_on_that_python(exported, tmp_path):
    spoil = (
        "from ai_edge_litert.interpreter import Interpreter\n"
        "get = Interpreter.get_tensor\n"
        "Interpreter.get_tensor = lambda *arguments: get(*arguments) ^ 1\n"
    )
    assert qat.verify(*exported).mismatches == 0
    found = qat.verify(*exported, python=python_after(spoil, tmp_path))
    assert (found.mismatches, found.max_lsb) == (24, 1)
    assert found.release.startswith("ai_edge_litert ")
    assert found.release in str(found)


def test_another_runtime_takes_the_place_of_one_that_it_lacks(exported, tmp_path):
    pytest.importorskip("tflite_micro")
    python = python_after("import sys; sys.modules['ai_edge_litert'] = None", tmp_path)
    found = qat.verify(*exported, python=python)
    assert (found.target, found.mismatches, found.others) == ("micro", 0, {})


@pytest.mark.parametrize(
    ("hidden", "cause"),
    [("ai_edge_litert=None, tflite_micro=None", "has no runtime"), ("numpy=None", "with NumPy")],
)
def test_a_python_that_cannot_run_it_is_named(hidden, cause, exported, tmp_path):
    python = python_after(f"import sys; sys.modules.update({hidden})", tmp_path)
    with pytest.raises(qat.QatError, match=f"{python} .*{cause}"):
        qat.verify(*exported, python=python)


@pytest.mark.parametrize(("python", "cause"), [("absent", "cannot start"), (3, "is the path")])
def test_what_is_no_python_is_refused(python, cause, exported):
    with pytest.raises(qat.QatError, match=cause):
        qat.verify(*exported, python=python)
