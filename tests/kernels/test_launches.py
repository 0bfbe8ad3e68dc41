import importlib.util
import shutil
from pathlib import Path

import pytest
import torch

from tests.helpers import run_python


@pytest.mark.skipif(
    not (torch.version.cuda and shutil.which("g++") and importlib.util.find_spec("triton")),
    reason="the simulated device needs a CUDA build of PyTorch, Triton and g++",
)
def test_launches_and_waits_on_a_simulated_device():
    options = [
        "-q",
        "-p",
        "tests.simulated_cuda",
        str(Path(__file__).with_name("launch_counts.py")),
    ]
    code = f"import pytest, sys; sys.stdout = sys.stderr; sys.exit(pytest.main({options}))"
    run_python(code, CUDA_VISIBLE_DEVICES="")
