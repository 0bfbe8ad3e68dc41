import sys

import pytest
import torch

from qat.kernels import fast_paths


@pytest.fixture(params=["cuda" if torch.cuda.is_available() else "interpreter"])
def gpu(request, monkeypatch):
    """The device whose tensors go to Triton. Without a GPU it is the CPU, in the interpreter."""
    pytest.importorskip("triton")
    if request.param == "cuda":
        return torch.device("cuda", 0)
    for name, module in list(sys.modules.items()):
        if name.startswith("qat.") and "on_gpu" in vars(module):
            monkeypatch.setattr(module, "on_gpu", lambda _: fast_paths.ENABLED)
    return torch.device("cpu")
