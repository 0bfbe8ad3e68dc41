"""Runs Numba kernels on as many threads as PyTorch uses."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
import torch
from numba.core import event

# Below this many elements a thread, waking it costs more than it saves.
GRAIN = 32768
_NOTICE = "qat: compiling CPU kernels, which can take half a minute. Numba caches them if it can."

# Numba's fallback thread pool aborts the process if two threads enter it at once. So does its
# OpenMP pool in a forked child, where this lock is therefore taken for good.
_pool = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _pool.acquire(blocking=False))


class _CompileNotice(event.Listener):
    """Says once why the program stands still. Loading a kernel from the cache is no such event."""

    is_due = True

    def on_start(self, event: Any) -> None:
        module = event.data["dispatcher"].py_func.__module__ or ""
        if self.is_due and module.startswith("qat.kernels.") and sys.stderr is not None:
            self.is_due = False
            print(_NOTICE, file=sys.stderr, flush=True)

    def on_end(self, event: Any) -> None:
        pass


compile_notice = _CompileNotice()
event.register("numba:compile", compile_notice)


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit`, with a cache on disk if Numba finds a folder that it may write to."""

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(**options, cache=True)(function)
        except (RuntimeError, OSError):
            return numba.njit(**options)(function)

    return decorate


# Python's error model would test every divisor for zero, which stops vectorization.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
serial = jit(**_OPTIONS)
# With no entry from Python, they compile much sooner. With no reference counting, a view is free.
allocating = jit(**_OPTIONS, no_cpython_wrapper=True)
_INNER = {**_OPTIONS, "_nrt": False, "no_cpython_wrapper": True}
inner = jit(**_INNER)
summing = jit(**_INNER, fastmath={"reassoc"})


def threaded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function(threads, *arguments)`, which loops over `prange(threads)`, both ways.

    The result is called with the number of elements in place of `threads`.
    """
    twin = FunctionType(function.__code__, function.__globals__)
    twin.__qualname__ = f"{function.__qualname__}_in_parallel"  # which names its cache
    alone = functools.partial(serial(function), 1)
    return functools.partial(launch, alone, jit(**_OPTIONS, parallel=True)(twin))


@inner
def share(count: int, threads: int, thread: int, unit: int = 1) -> tuple[int, int]:
    """A thread's part of `count` items, which starts at a multiple of `unit`."""
    index = numba.int64(thread)  # prange counts in uint64, which mixes with int64 to give floats
    units = -(-count // unit)
    return units * index // threads * unit, min(count, units * (index + 1) // threads * unit)


def launch(
    serial: Callable[..., Any], parallel: Callable[..., Any], elements: int, *arguments: Any
) -> Any:
    """Call `parallel(threads, *arguments)` where that pays and is safe, else `serial`."""
    if elements < 2 * GRAIN or (torch_threads := torch.get_num_threads()) == 1:
        return serial(*arguments)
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
