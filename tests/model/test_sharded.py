"""FSDP2 on two gloo processes, which run every scenario once."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import qat
from tests.helpers import Net, exported, images, litert_outputs, ranges, small_cnn, trained
from tests.model.test_distributed import batch, fit
from tests.ranks import results_of_ranks, run_as_rank

# One group, so that the ranks are started once.
pytestmark = [pytest.mark.ranks, pytest.mark.xdist_group("sharded")]

WHOLE = StateDictOptions(full_state_dict=True)
PROBE = torch.cat([batch(0)[:2], batch(1)[:2]])


def shard(model, units=(0, 5), shape=(2,), **options):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    for unit in (*(model[i] for i in units), model):
        fully_shard(unit, mesh=mesh, **options)
    return model


def replicated(rank):
    return fit(DistributedDataParallel(qat.prepare(small_cnn())), rank).module


def by_layer(rank):
    return fit(shard(qat.prepare(small_cnn())), rank)


def as_one_unit(rank):
    return fit(shard(qat.prepare(small_cnn()), ()), rank)


def prepared_after_sharding(rank):
    return fit(qat.prepare(shard(small_cnn()), images()), rank)


def norm_in_its_own_unit(rank):
    return fit(shard(qat.prepare(small_cnn()), (0, 1, 5), reshard_after_forward=True), rank)


def hybrid(rank):
    return fit(shard(qat.prepare(small_cnn()), shape=(2, 1)), rank)


def checkpointed(rank):
    model = small_cnn()
    model[0], model[5] = checkpoint_wrapper(model[0]), checkpoint_wrapper(model[5])
    return fit(shard(qat.prepare(model)), rank)


def inside_a_larger_model(rank):
    return fit(shard(nn.Sequential(qat.prepare(small_cnn())), ()), rank)[0]


def compiled(rank):
    model = shard(qat.prepare(small_cnn(), images()))
    fit(torch.compile(model, backend="eager"), rank)
    return model


def in_bf16(rank):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    model = qat.prepare(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 1)))
    return fit(shard(model, (0,), mp_policy=policy), rank)


def calibrated_apart(rank):
    model = shard(qat.prepare(small_cnn()))
    qat.calibrate(model, [batch(rank)] * (1 + rank))
    return model


def with_a_new_shape_on_one_rank(rank):
    model = fit(shard(qat.prepare(nn.Sequential(nn.Conv2d(3, 2, 1))), (0,)), rank)
    return trained(model, batch(rank)[:, :, : 4 if rank else 8], steps=1)


class Decoding(nn.Module):
    def forward(self, x):
        return x if self.training else 3 * x.tanh()


def with_an_op_that_only_eval_runs(rank):
    return fit(shard(qat.prepare(small_cnn().append(Decoding()))), rank)


def recurrent(rank):
    layers = {"a": nn.GRU(8, 4, batch_first=True), "b": nn.LSTM(4, 4, batch_first=True)}
    model = qat.prepare(nn.Sequential(Net(lambda m, x: m.b(m.a(x[:, 0])[0])[0], **layers)))
    return fit(shard(model, (0,)), rank)


def trained_in_eval_mode(rank):
    model = calibrated_apart(rank).eval()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(3):
        optimizer.zero_grad()
        model(2 * batch(rank)).square().mean().backward()
        optimizer.step()
    return model


LIKE_REPLICATED = [
    *(by_layer, as_one_unit, prepared_after_sharding, norm_in_its_own_unit, hybrid),
    *(checkpointed, inside_a_larger_model, compiled),
]
SCENARIOS = [
    *(replicated, *LIKE_REPLICATED, in_bf16, calibrated_apart),
    *(with_a_new_shape_on_one_rank, trained_in_eval_mode),
    *(with_an_op_that_only_eval_runs, recurrent),
]


def outcome(model, path):
    """Both ranks write the same path, as a script would."""
    found = {"trained ranges": ranges(model)}
    qat.export(model, path, PROBE)
    found["mismatches"] = qat.verify(model, path, [PROBE]).mismatches
    return {**found, "ranges": ranges(model), "file": exported(model, PROBE)}


def round_trips(rank, folder):
    model = by_layer(rank)
    qat.calibrate(model, [PROBE])  # each rank has normalized its own, very different, batches
    dcp.save(get_model_state_dict(model), checkpoint_id=folder / "shards")
    whole = copy.deepcopy(get_model_state_dict(model, options=WHOLE))
    found = {"file": exported(model, PROBE), "summary": str(qat.summary(model, [PROBE]))}
    with torch.no_grad():
        found["eval"] = model.eval()(PROBE)
    model.reshard()  # or a new optimizer would get the gathered parameters

    twins = [shard(qat.prepare(small_cnn(), images())), shard(qat.prepare(small_cnn()))]
    state = get_model_state_dict(twins[0])
    dcp.load(state, checkpoint_id=folder / "shards")
    set_model_state_dict(twins[0], state)
    set_model_state_dict(twins[1], dict(whole), options=WHOLE)
    twins.append(qat.prepare(small_cnn()))
    twins[2].load_state_dict(whole)
    found["loaded"] = [exported(twin, PROBE) for twin in twins]
    found["resumed"] = [exported(fit(each, rank), PROBE) for each in (model, *twins[:2])]
    return {**found, "weights": {k: x for k, x in whole.items() if "_qat" not in k}}


def work(rank, folder):
    results = {}
    for scenario in SCENARIOS:
        torch.manual_seed(0)
        name = scenario.__name__
        results[name] = outcome(scenario(rank), folder / f"{name}.tflite")
    results["round trips"] = round_trips(rank, folder)
    model = qat.prepare(small_cnn(), images(), qat.Config(range_estimator="learned"))
    with pytest.raises(qat.QatError, match="learned scales cannot be sharded"):
        fit(shard(model), rank)
    return results


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return results_of_ranks(__name__, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_ranks_export_the_same_exact_file(name, results):
    first, second = (each[name] for each in results)
    assert first["file"] == second["file"]
    assert first["mismatches"] == second["mismatches"] == 0


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in LIKE_REPLICATED])
def test_training_is_that_of_a_replicated_model(name, results):
    expected = results[0]["replicated"]
    for found in (each[name] for each in results):
        actual, wanted = (torch.stack([*x["trained ranges"].values()]) for x in (found, expected))
        torch.testing.assert_close(actual, wanted, rtol=1e-3, atol=1e-3)


def test_export_joins_calibrations(results):
    low, high, _ = results[0]["calibrated_apart"]["ranges"]["input input"]
    assert (low, high) == (batch(0).min(), batch(1).max())


def test_training_in_eval_mode_moves_the_ranges(results):
    before, after = (
        results[0][name]["ranges"]["input input"]
        for name in ("calibrated_apart", "trained_in_eval_mode")
    )
    assert after[0] < before[0] < 0 < before[1] < after[1]


def test_eval_equals_the_file_and_is_near_float(results):
    found, model = results[0]["round trips"], small_cnn().eval()
    assert litert_outputs(found["file"], [PROBE])[0].equal(found["eval"])
    model.load_state_dict(found["weights"])
    assert (found["eval"] - model(PROBE)).norm() < 0.05 * model(PROBE).norm()
    assert "conv" in found["summary"]


def test_sharded_and_whole_checkpoints_load_and_resume(results):
    for found in (each["round trips"] for each in results):
        assert set(found["loaded"]) == {found["file"]}
        assert len(set(found["resumed"]) - {found["file"]}) == 1


if __name__ == "__main__":
    run_as_rank(work)
