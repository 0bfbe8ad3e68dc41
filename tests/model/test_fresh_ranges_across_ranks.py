"""Ranks see different rows, and must end with the same ranges however those were reached."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import qat
from tests.helpers import Net, ranges

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def ranges_after_training(rank, mode):
    torch.manual_seed(0)
    model = qat.prepare(Net(lambda m, x: m.a(x) if m.training else 8 * m.a(x), a=nn.Linear(4, 2)))
    qat.calibrate(model, [torch.randn(8, 4)])
    wrapper, x = DistributedDataParallel(model).train(mode), torch.randn(8, 4) + 50 * rank
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(4):
        optimizer.zero_grad()
        wrapper(x).square().mean().backward()
        optimizer.step()
    return ranges(model)


@pytest.mark.ranks
def test_eval_only_ranges_and_training_in_eval_mode(tmp_path):
    command = [sys.executable, "-m", __name__, str(tmp_path)]
    options = {"cwd": Path(__file__).parents[2], "env": {**os.environ, **LOOPBACK}}
    children = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
    assert [child.wait() for child in children] == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for found in first:
        assert found["input input_0"][1] > 30
        assert {int(row[2]) for row in found.values()} == {5}


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=90)
    )
    torch.save([ranges_after_training(rank, mode) for mode in (True, False)], folder / f"{rank}.pt")
    dist.destroy_process_group()
