"""Two gloo processes on this machine, each of which runs a test module as a script."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def results_of_ranks(module, folder):
    """What each rank's `work` has returned. As a script, `module` must call `run_as_rank`."""
    options = {"cwd": Path(__file__).parents[1], "env": {**os.environ, **LOOPBACK}}
    command = [sys.executable, "-m", module, folder]
    processes = [subprocess.Popen([*command, rank], **options) for rank in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in "01"]


def run_as_rank(work):
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    store, timeout = (folder / "store").as_uri(), timedelta(seconds=120)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    torch.save(work(rank, folder), folder / f"{rank}.pt")
    dist.destroy_process_group()
