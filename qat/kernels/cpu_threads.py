"""Runs Numba kernels on as many threads as PyTorch uses."""

import os
import threading
from collections.abc import Callable
from typing import Any

import numba
import torch

# Below this many elements a thread, waking it costs more than it saves.
GRAIN = 32768

# Numba's fallback thread pool aborts the process if two threads enter it at once. So does its
# OpenMP pool in a forked child, where this lock is therefore taken for good.
_pool = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _pool.acquire(blocking=False))


def launch(
    serial: Callable[..., Any], parallel: Callable[..., Any], elements: int, *arguments: Any
) -> Any:
    """Call `parallel(threads, *arguments)` where that pays and is safe, else `serial`."""
    torch_threads = torch.get_num_threads()
    threads = min(torch_threads, elements // GRAIN, numba.config.NUMBA_NUM_THREADS)
    if threads < 2 or not _pool.acquire(blocking=False):
        return serial(*arguments)
    try:
        users_threads = numba.get_num_threads()
        # Starting Numba's pool resets the thread count of the OpenMP runtime that both share.
        if torch.get_num_threads() != torch_threads:
            torch.set_num_threads(torch_threads)
        if users_threads == threads:
            return parallel(threads, *arguments)
        numba.set_num_threads(threads)
        try:
            return parallel(threads, *arguments)
        finally:
            numba.set_num_threads(users_threads)
    finally:
        _pool.release()
