"""The counts of launches and a sample of the GPU's tests, on the simulated device."""

import importlib.util
import shutil
from pathlib import Path

import pytest
import torch

from tests.helpers import run_python

# Mostly those with few Triton launches, since the interpreter is slow.
_LIFE_CYCLE = "test_accelerators.py::test_training_eval_and_export"
SAMPLE = [
    "kernels/launch_counts.py",
    f"{_LIFE_CYCLE}[cuda without Triton-unrolled peephole LSTM]",
    *(f"{_LIFE_CYCLE}[mps-{name}]" for name in ("residual block", "GRU", "attention")),
    "test_accelerators.py::test_an_average_over_state_dicts[cuda without Triton-learned]",
    "test_accelerators.py::test_an_average_over_state_dicts[mps-ema]",
    "model/test_calls.py::test_a_training_step_reads_nothing_back_from_the_device[cuda]",
    "kernels/test_fake_quant.py::test_values_range_and_gradient[cuda]",
]


@pytest.mark.skipif(
    not (torch.version.cuda and shutil.which("g++") and importlib.util.find_spec("triton")),
    reason="the simulated device needs a CUDA build of PyTorch, Triton and g++",
)
def test_a_sample_on_a_simulated_device():
    """In a process of its own, since the simulation changes PyTorch for good."""
    tests = [f"{Path(__file__).parents[1]}/{name}" for name in SAMPLE]
    options = ["-q", "-p", "tests.simulated_cuda", *tests]
    code = f"import pytest, sys; sys.stdout = sys.stderr; sys.exit(pytest.main({options}))"
    run_python(code, CUDA_VISIBLE_DEVICES="")
