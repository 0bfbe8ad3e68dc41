"""Seconds that a new process takes, with an empty kernel cache and then with a full one."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import torch

_SCRIPT = """
import time, torch
from qat_recipes import models
model, x = models.{}.to("{device}"), torch.randn(32, 1, 49, 10, device="{device}")
start = time.perf_counter()
import qat
imported = time.perf_counter()
float(qat.prepare(model)(x).sum().backward() or next(model.parameters()).grad.sum())
print(imported - start, time.perf_counter() - imported)
"""
_MODELS = {"DS-CNN": "ds_cnn()", "LSTM": "RecurrentSpotter()"}


def run(device: torch.device) -> Iterator[dict[str, object]]:
    for name, model in _MODELS.items():
        command = [sys.executable, "-c", _SCRIPT.format(model, device=device)]
        with tempfile.TemporaryDirectory() as cache:
            settings = dict.fromkeys(("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"), cache)
            settings["OMP_NUM_THREADS"] = str(torch.get_num_threads())
            cold, warm = (
                subprocess.check_output(command, env={**os.environ, **settings}).split()
                for _ in range(2)
            )
        seconds = {"import": warm[0], "first step, warm": warm[1], "first step, cold": cold[1]}
        yield {"model": name, **{key: f"{float(value):.2f}" for key, value in seconds.items()}}
