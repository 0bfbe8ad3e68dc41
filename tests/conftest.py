import ctypes
import gc
import os
import platform
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.sweeps import RUNTIMES, mark_cases_out_of_turn
from tests.triton_interpreter import patch_the_language_once_a_launch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
    patch_the_language_once_a_launch()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    if config.getoption("numprocesses", None):  # or each worker's threads would fight for the cores
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    # Collections took a thirteenth of the time, mostly to look through imported modules again.
    gc.set_threshold(20_000)
    if platform.libc_ver()[0] == "glibc":  # and so did page faults in memory that was just freed
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**28)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    mark_cases_out_of_turn(items)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _no_compile_notice():
    """It would land in the output of whichever test first meets an empty kernel cache."""
    from qat.kernels.cpu.threads import compile_notice

    compile_notice.is_due = False


@pytest.fixture(params=["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=RUNTIMES)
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
