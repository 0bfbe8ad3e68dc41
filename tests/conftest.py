import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.triton_interpreter import patch_the_language_once_a_launch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
    patch_the_language_once_a_launch()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _no_compile_notice():
    """It would land in the output of whichever test first meets an empty kernel cache."""
    from qat.kernels.cpu_threads import compile_notice

    compile_notice.is_due = False


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=["reference", "xnnpack", "micro"])
def target(request):
    if request.param == "micro":
        pytest.importorskip("tflite_micro", reason="there is no wheel for this platform")
    return request.param


@pytest.fixture
def real_data():
    """Finds a file under $QAT_TEST_DATA, or skips."""

    def find(name):
        path = Path(os.environ.get("QAT_TEST_DATA", ""), name)
        if "QAT_TEST_DATA" not in os.environ or not path.exists():
            pytest.skip(f"needs {name} in the folder that QAT_TEST_DATA names")
        return path

    return find


@pytest.fixture
def without_arena():
    from tests.helpers import without_measuring_the_arena  # after TRITON_INTERPRET is set

    with without_measuring_the_arena():
        yield
