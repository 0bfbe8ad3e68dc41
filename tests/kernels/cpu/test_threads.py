import os
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import qat
from qat.kernels.cpu.threads import compile_notice, launch, serial
from qat.kernels.fake_quant import fake_quantize

QPARAMS = torch.tensor([0.5, -2, 3])


@pytest.mark.parametrize("threads", [1, 2])
def test_follows_the_thread_count_of_torch(threads):
    import numba

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        used = launch(lambda: 1, lambda _: numba.get_num_threads(), 10**6)
        assert used == min(threads, numba.config.NUMBA_NUM_THREADS)
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)


def test_compiling_our_kernels_is_announced_once_and_loading_them_is_not(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(compile_notice, "is_due", True)
    (path := tmp_path / "twice.py").write_text("def twice(x):\n    return 2 * x\n")

    def lines(module, x):
        function = runpy.run_path(str(path))["twice"]
        function.__module__ = module
        function.__globals__["__name__"] = __name__  # which a cached kernel imports
        assert serial(function)(x) == 2 * x
        return capsys.readouterr().err.splitlines()

    assert lines("the_users_own", 1) == []
    assert lines("qat.kernels.recurrent.cpu_lstm", 1) == []  # it is in the cache by now
    (line,) = lines("qat.kernels.recurrent.cpu_lstm", 1.5)
    assert line.startswith("qat: compiling")
    assert lines("qat.kernels.cpu.fake_quant", 1j) == []


def test_calls_from_several_threads():
    x = torch.randn(300_000)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: fake_quantize(x, QPARAMS)[0], range(16)))
    assert all(result.equal(fake_quantize(x, QPARAMS)[0]) for result in results)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
def test_survives_a_fork_after_a_parallel_call():
    script = """
import torch
from qat.kernels.fake_quant import fake_quantize
torch.set_num_threads(2)
x, qparams = torch.randn(300_000), torch.tensor([0.5, -2, 3])
expected = fake_quantize(x, qparams)[0]
def collate(_):
    torch.set_num_threads(2)
    return fake_quantize(x, qparams)[0].numpy()
options = {"num_workers": 1, "collate_fn": collate, "multiprocessing_context": "fork"}
loader = torch.utils.data.DataLoader([0], **options)
assert (next(iter(loader)) == expected.numpy()).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_a_read_only_install_and_home_folder_train(tmp_path):
    """A file in each folder's place stops even the superuser from writing there."""
    package = shutil.copytree(
        Path(qat.__file__).parent, tmp_path / "qat", ignore=shutil.ignore_patterns("__pycache__")
    )
    for marker in package.rglob("__init__.py"):
        marker.with_name("__pycache__").touch()
    (home := tmp_path / "home").touch()
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(home))
    script = (
        "import torch, qat, qat.kernels.recurrent.cpu_lstm\n"
        f"assert qat.__file__.startswith({str(tmp_path)!r})\n"
        "qat.prepare(torch.nn.Linear(4, 2))(torch.randn(3, 4)).sum().backward()"
    )
    command = [sys.executable, "-c", script]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, **folders}, check=True)
