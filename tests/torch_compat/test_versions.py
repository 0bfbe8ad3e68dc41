import ast
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import qat
from qat.torch_compat.versions import check_version
from tests.helpers import run_python

PACKAGE = Path(qat.__file__).parent


@pytest.mark.parametrize("version", ["2.11.0a0+git1234", "2.11.0.dev20260101", "2.14.1+cu130"])
def test_a_tested_release_or_its_pre_release_is_accepted_quietly(version):
    with warnings.catch_warnings(action="error"):
        check_version(version)


def test_an_older_release_is_refused():
    with pytest.raises(ImportError, match=r"2\.11 or later, and found 2\.9\.1"):
        check_version("2.9.1")


def test_on_a_newer_release_only_the_features_whose_interfaces_changed_fail():
    script = """
import pytest, torch, torch._dynamo
from torch.utils.checkpoint import checkpoint
torch.__version__ = "3.0.0"
del torch._C._dynamo.eval_frame._FrameAction, torch._pack_padded_sequence
top_hooks = vars(torch._C._autograd).pop("_top_saved_tensors_default_hooks")
import qat
x = torch.randn(4, 2)
for _ in range(2):
    model = qat.prepare(torch.nn.Linear(2, 2))
    model(x).sum().backward()
    model.eval()(x)
torch._C._autograd._top_saved_tensors_default_hooks = top_hooks  # checkpoint() itself needs it
del torch.utils.checkpoint.CheckpointFunction
with pytest.raises(qat.QatError, match="private PyTorch interface for activation checkpointing"):
    checkpoint(model.train(), x, use_reentrant=False)
torch.compiler.is_compiling = lambda: True
with pytest.raises(qat.QatError, match="private PyTorch interface for torch.compile"):
    model(x)
"""
    printed = run_python(script, PYTHONWARNINGS="always", QAT_FAST_PATHS="0").stderr
    assert printed.count("QatWarning: exact-qat is tested with PyTorch") == 1


def test_no_other_package_uses_a_private_name_of_pytorch():
    owners = torch, torch.Tensor, nn.Linear(1, 1), nn.modules.module, nn.modules.batchnorm
    owners += nn.modules.dropout, torch.overrides, nn.parallel.DistributedDataParallel
    private = {n for owner in owners for n in dir(owner) if n[0] == "_" and n[:2] != "__"}
    private |= {"_dynamo", "_join_config"}
    found = []
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                found += [(path.parent.name, node.attr)] * (node.attr in private)
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                names = *node.module.split("."), *(alias.name for alias in node.names)
                found += [(path.parent.name, name) for name in names if name[0] == "_"]
    assert {package for package, _ in found} == {"torch_compat"}, found
