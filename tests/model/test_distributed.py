"""Two gloo processes run every scenario once, and the tests compare what each was left with."""

import contextlib
import copy
import functools
import warnings

import pytest
import torch
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import qat
from tests.helpers import Net, exported, images, ranges, small_cnn, trained
from tests.ranks import results_of_ranks, run_as_rank

# One group, so that the ranks are started once.
pytestmark = [pytest.mark.ranks, pytest.mark.xdist_group("distributed")]


def batch(rank, step=0):
    generator = torch.Generator().manual_seed(10 * step + rank)
    return torch.randn(8, 3, 8, 8, generator=generator) + (3 if rank else -3)


def fit(wrapper, rank):
    for step in range(3):
        trained(wrapper, batch(rank, step), steps=1)
    return wrapper


def plain(rank):
    return fit(DistributedDataParallel(qat.prepare(small_cnn())), rank)


def prepared_after_wrapping(rank):
    return fit(qat.prepare(DistributedDataParallel(small_cnn())), rank)


def copied(rank):
    return fit(copy.deepcopy(plain(rank)), rank)


def compiled_outside(rank):
    wrapper = DistributedDataParallel(qat.prepare(small_cnn(), images()))
    return fit(torch.compile(wrapper, backend="eager"), rank)


def compiled_inside(rank):
    model = torch.compile(qat.prepare(small_cnn(), images()), backend="eager", fullgraph=True)
    return fit(DistributedDataParallel(model), rank)


def static_graph(rank):
    return fit(DistributedDataParallel(qat.prepare(small_cnn()), static_graph=True), rank)


def finding_unused(rank):
    return fit(DistributedDataParallel(qat.prepare(small_cnn()), find_unused_parameters=True), rank)


def delayed_reduce(rank):
    """With no step, since PyTorch does not wait for a delayed all-reduce on gloo."""
    model = qat.prepare(small_cnn())
    delayed = {"delay_all_reduce_named_params": list(model.named_parameters())[-2:]}
    wrapper = DistributedDataParallel(model, **delayed, param_to_hook_all_reduce=model[0].bias)
    for step in range(3):
        wrapper(batch(rank, step)).sum().backward()
    return wrapper


def compiled_as(setting, place):
    def scenario(rank):
        torch.compiler.reset()
        model = qat.prepare(nn.Conv2d(3, 2, 1), images())
        run = functools.partial(torch.compile, backend="eager")
        with torch._dynamo.config.patch(optimize_ddp=setting):
            if place == "replicated":
                return fit(run(replicate(model)), rank)
            wrapper = DistributedDataParallel(run(model) if place == "inside" else model)
            is_whole = setting == "python_reducer"
            return fit(run(wrapper, fullgraph=is_whole) if place == "outside" else wrapper, rank)

    scenario.__name__ = f"{setting} {place}"
    return scenario


def compressed_and_zero_redundant(rank):
    wrapper = DistributedDataParallel(qat.prepare(small_cnn()), gradient_as_bucket_view=True)
    wrapper.register_comm_hook(None, fp16_compress_hook)
    optimizer = ZeroRedundancyOptimizer(wrapper.parameters(), torch.optim.SGD, lr=0.01)
    for step in range(3):
        optimizer.zero_grad()
        wrapper(batch(rank, step)).square().mean().backward()
        optimizer.step()
    return wrapper


def python_reducer_in_eval_mode(rank):
    model = qat.prepare(nn.Conv2d(3, 2, 1))
    qat.calibrate(model, [images()])
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        wrapper = DistributedDataParallel(model).eval()
    wrapper(batch(rank)).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    return wrapper


def replicated(rank):
    model = Net(lambda m, x: m.a(x), a=qat.prepare(nn.Conv2d(3, 2, 1)))
    return fit(replicate(model), rank).a


def own_buffers(rank):
    model = qat.prepare(nn.Conv2d(3, 2, 1))
    return fit(DistributedDataParallel(model, broadcast_buffers=False), rank)


def accumulating(rank):
    wrapper = DistributedDataParallel(qat.prepare(small_cnn()))
    optimizer = torch.optim.SGD(wrapper.parameters(), 0.01)
    for step in range(3):
        with wrapper.no_sync() if step < 2 else contextlib.nullcontext():
            wrapper(batch(rank, step)).square().mean().backward()
    optimizer.step()
    return wrapper


def calibrated_apart_and_frozen(rank):
    model = qat.prepare(small_cnn())
    qat.calibrate(model, [batch(rank)])
    qat.freeze(model)
    return fit(DistributedDataParallel(model), rank)


def evaluated_on_one_rank(rank):
    wrapper = DistributedDataParallel(qat.prepare(small_cnn()), broadcast_buffers=False)
    qat.freeze(wrapper, ranges=False)
    fit(wrapper, rank)
    if rank == 0:
        with torch.no_grad():
            wrapper.eval()(images())
    return fit(wrapper, rank)


def other_paths(rank):
    model = Net(lambda m, x: m.a(x.tanh() if x.shape[2] == 4 else x), a=nn.Conv2d(3, 2, 1))
    wrapper = fit(DistributedDataParallel(qat.prepare(model)), rank)
    trained(wrapper, batch(rank)[:, :, : 4 if rank else 8], steps=1)
    return fit(wrapper, rank)


def nan_on_one_rank(rank):
    wrapper = DistributedDataParallel(qat.prepare(nn.Conv2d(3, 2, 1)))
    for value in 4, *[torch.nan if rank else 2] * 15:
        wrapper(torch.full((1, 3, 8, 8), float(value))).sum().backward()
    return wrapper


def out_of_step(rank):
    """Each rank misses some batches, and one has the greatest value of the last window."""
    wrapper = DistributedDataParallel(qat.prepare(nn.Conv2d(3, 2, 1)))
    for step, values in enumerate([(-9, 9), *[(-1, 1)] * 10, (1, 2), *[(-1, 1)] * 4]):
        value = torch.nan if step % 4 == 1 + rank else float(values[rank])
        wrapper(torch.full((1, 3, 8, 8), value)).sum().backward()
    return wrapper


def uneven(rank):
    wrapper = DistributedDataParallel(qat.prepare(small_cnn()))
    for _ in range(2):
        with wrapper.join():
            trained(wrapper, batch(rank), steps=1 + rank)
    return wrapper


def idle(rank):
    wrapper = DistributedDataParallel(qat.prepare(small_cnn()))
    with warnings.catch_warnings(record=True) as caught, wrapper.join():
        warnings.simplefilter("always")
        trained(wrapper, batch(rank), steps=rank)
    return [str(warning.message) for warning in caught]


LIKE_PLAIN = [
    *(prepared_after_wrapping, compiled_outside, compiled_inside),
    *(static_graph, finding_unused, delayed_reduce, replicated, own_buffers),
    compressed_and_zero_redundant,
    *(
        compiled_as("python_reducer", place)
        for place in ("nowhere", "inside", "outside", "replicated")
    ),
    compiled_as("no_optimization", "outside"),
    compiled_as("python_reducer_without_compiled_forward", "inside"),
]
SCENARIOS = [
    *(plain, *LIKE_PLAIN, copied, accumulating, calibrated_apart_and_frozen),
    *(evaluated_on_one_rank, other_paths, nan_on_one_rank, uneven, python_reducer_in_eval_mode),
    out_of_step,
]


def work(rank, folder):
    results = {}
    for scenario in SCENARIOS:
        torch.manual_seed(0)
        wrapper = scenario(rank)
        results[scenario.__name__] = ranges(wrapper), exported(wrapper, images(1))
    results["idle"] = idle(rank)
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return results_of_ranks(__name__, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_ranks_end_with_the_same_ranges_and_file(name, results):
    (first_ranges, first_file), (second_ranges, second_file) = (each[name] for each in results)
    torch.testing.assert_close(first_ranges, second_ranges, rtol=0, atol=0)
    assert all(row[2] > 0 for row in first_ranges.values())
    assert first_file == second_file


@pytest.mark.parametrize("name", [s.__name__ for s in (plain, accumulating, *LIKE_PLAIN)])
def test_a_range_is_that_of_the_whole_batch(name, results):
    alone = qat.prepare(small_cnn())
    for step in range(3):
        alone(torch.cat([batch(0, step), batch(1, step)]))
    assert results[0][name][0]["input input"].equal(ranges(alone)["input input"])


def test_calibrations_are_joined(results):
    expected = [batch(0).min(), batch(1).max(), 1]
    assert results[0]["calibrated_apart_and_frozen"][0]["input input"].tolist() == expected


def test_a_rank_that_saw_nothing_lets_a_range_narrow(results):
    assert results[1]["nan_on_one_rank"][0]["input input"].tolist() == [2, 2, 16]


def test_ranks_close_their_windows_together(results):
    assert results[0]["out_of_step"][0]["input input"].tolist() == [-1, 2, 16]


def test_a_join_ends_with_the_ranges_of_every_rank(results):
    low, high, _ = results[0]["uneven"][0]["input input"]
    assert (low < -4, high > 4) == (True, True)


def test_a_rank_with_no_data_is_warned_of_and_not_waited_for(results):
    assert any("ranges are not shared" in message for message in results[1]["idle"])


if __name__ == "__main__":
    run_as_rank(work)
