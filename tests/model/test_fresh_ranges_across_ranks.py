"""Ranks see different rows, and must end with the same ranges however those were reached."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import qat
from tests.helpers import Net, ranges
from tests.ranks import results_of_ranks, run_as_rank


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
    first, second = results_of_ranks(__name__, tmp_path)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for found in first:
        assert found["input input_0"][1] > 30
        assert {int(row[2]) for row in found.values()} == {5}


if __name__ == "__main__":
    run_as_rank(lambda rank, _: [ranges_after_training(rank, mode) for mode in (True, False)])
