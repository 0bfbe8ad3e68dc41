"""Whatever the source imports is declared in setup.py, or is optional and says so when missing."""

import ast
import importlib.metadata
import importlib.util
import re
import sys
from pathlib import Path

import pytest
import torch

import qat
from qat.kernels import fast_paths
from qat.model.pretrained import saved_state
from qat.targets import TARGETS
from tests.helpers import source_files

ROOT = Path(__file__).parents[1]
OWN = {"qat", "qat_recipes", "qat_triton_kernels"}
# With where each may be imported. The tests below take each away.
OPTIONAL = {
    "safetensors": "qat/model/pretrained.py",
    "tflite_micro": "qat/tflite/interpreters.py",
    "triton": "triton_kernels/",
}


def top_level_names(package):
    record = importlib.metadata.distribution(package).read_text("RECORD")
    return set(re.findall(r"^\w+(?=/|\.py,)", record, re.MULTILINE))


def declared():
    nodes = ast.walk(ast.parse((ROOT / "setup.py").read_bytes()))
    (listed,) = (x for x in nodes if isinstance(x, ast.keyword) and x.arg == "install_requires")
    return {re.match(r"[\w.-]+", x)[0] for x in ast.literal_eval(listed.value)}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "import_module":
            yield from (x.value for x in node.args[:1] if isinstance(x, ast.Constant))


def test_every_import_is_declared_and_every_declared_package_is_imported():
    required = {package: top_level_names(package) for package in declared()}
    used, undeclared = set(), []
    for path in source_files():
        place = path.relative_to(ROOT).as_posix()
        for name in {module.partition(".")[0] for module in imported_by(path)}:
            if name in OWN or name in sys.stdlib_module_names:
                continue
            found = {package for package, names in required.items() if name in names}
            used |= found
            if not (found or (name in OPTIONAL and place.startswith(OPTIONAL[name]))):
                undeclared.append(f"{name} in {place}")
    assert undeclared == []
    assert used == required.keys()


def test_no_optional_package_is_needed_to_import_qat():
    """Triton's kernels are loaded on first use, which tests/fastpaths/test_switch.py checks."""
    for name, place in OPTIONAL.items():
        if place.startswith("qat/"):
            text = (ROOT / place).read_text(encoding="utf-8")
            assert not re.search(rf"^(from|import) {name}\b", text, re.MULTILINE)


def test_without_safetensors(monkeypatch, tmp_path):
    class PreTrainedModel(torch.nn.Module):
        name_or_path = tmp_path
        config = type("PretrainedConfig", (), {"architectures": ["PreTrainedModel"]})

    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(qat.QatError, match="pip install safetensors"):
        saved_state(PreTrainedModel())


def test_without_tflite_micro(monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite_micro", None)
    with pytest.raises(qat.QatError, match=r"running target 'micro' needs .*tflite-micro"):
        TARGETS["micro"].require_installed()


def test_without_triton(monkeypatch):
    for name in [*sys.modules]:
        if name.startswith("qat_triton_kernels") or name == "qat.kernels.gpu.training":
            monkeypatch.delitem(sys.modules, name)
    for name in "triton", "triton.language":
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(fast_paths, "gpu", fast_paths.gpu.__wrapped__)  # past the caches
    with pytest.warns(qat.QatWarning, match=r"Triton cannot run on cuda \(ModuleNotFoundError"):
        assert not fast_paths._triton_runs.__wrapped__(torch.device("cuda"))
