import copy
import io
import pickletools
import zipfile

import pytest
import torch
from torch import nn

import qat
from qat.graph import planner
from qat.graph.passes.fuse import fuse
from tests.helpers import Net, calibrated, exported, images, ranges, small_cnn, trained
from tests.stored.model import Stored

pytestmark = pytest.mark.filterwarnings("error::qat.QatWarning")


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.fixture
def model():
    return trained(qat.prepare(small_cnn()), images())


def test_a_checkpoint_loads_strictly_before_any_call(model, tmp_path):
    torch.save(model.state_dict(), tmp_path / "model.pt")
    fresh, x = qat.prepare(small_cnn()), images()
    fresh.load_state_dict(torch.load(tmp_path / "model.pt", weights_only=True))
    assert exported(fresh, x) == exported(model, x)
    assert exported(trained(fresh, x)) == exported(trained(model, x))


def test_it_loads_through_a_parent_module(model):
    parent = nn.ModuleDict({"net": qat.prepare(small_cnn())})
    parent.load_state_dict(nn.ModuleDict({"net": model}).state_dict())
    assert exported(parent["net"], images(1)) == exported(model)


def test_a_float_checkpoint_loads_and_the_ranges_start_again(model):
    source = small_cnn()
    model.load_state_dict(source.state_dict())
    assert model[0].weight.equal(source[0].weight)
    assert not any(row.any() for row in ranges(model).values())


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", 99, "version 99"),
        ("version", [1, 2], "'_qat.version' is damaged"),
        ("ranges.78", [1.0, 2], "'_qat.ranges.78' is damaged"),
        ("ranges.x", [1.0, 2, 3], "'_qat.ranges.x' is damaged"),
        ("config", [123.0, 1], "'_qat.config' is damaged"),
        ("other", 1, "'_qat.other' is damaged"),
    ],
)
def test_state_that_cannot_be_read_is_refused(model, key, value, message):
    with pytest.raises(qat.QatError, match=message):
        model.load_state_dict({**model.state_dict(), f"_qat.{key}": torch.tensor(value)})


def test_a_range_has_the_same_key_whether_or_not_its_ops_are_fused(monkeypatch):
    source, x = small_cnn(), images()
    fused = calibrated(copy.deepcopy(source), x)
    with monkeypatch.context() as patch:
        patch.setattr(planner, "PASSES", [each for each in planner.PASSES if each is not fuse])
        apart = calibrated(source, x)
    assert len(ranges(apart)) == len(ranges(fused)) + 2
    assert_same({name: ranges(apart)[name] for name in ranges(fused)}, ranges(fused))
    fresh = qat.prepare(small_cnn(), x)
    fresh.load_state_dict(apart.state_dict())
    assert exported(fresh, x) == exported(fused, x)


@pytest.mark.parametrize(("first", "then"), [("fused", "unrolled"), ("loop", "fused")])
def test_another_lowering_has_the_same_keys_and_needs_no_calibration(first, then):
    x, configs = torch.randn(5, 2, 3), [qat.Config(recurrent_lowering=f) for f in (first, then)]
    source = nn.LSTM(3, 4)
    saved, expected = (calibrated(copy.deepcopy(source), x, config=config) for config in configs)
    assert saved.state_dict().keys() == expected.state_dict().keys()
    fresh = qat.prepare(nn.LSTM(3, 4), x, configs[1])
    with pytest.warns(qat.QatWarning, match=f"recurrent_lowering='{first}', not '{then}'"):
        fresh.load_state_dict(saved.state_dict())
    assert exported(fresh, x) == exported(expected, x)


@pytest.mark.parametrize("estimator", ["ema", "learned"])
def test_entries_own_their_memory_and_lie_on_the_models_device(estimator, device, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    config, x = qat.Config(range_estimator=estimator), images()
    model = trained(qat.prepare(small_cnn(), x, config), x).to(device)
    assert {value.device.type for value in model.state_dict().values()} == {device.type}
    safetensors.save_model(model, tmp_path / "model.safetensors")
    fresh = qat.prepare(small_cnn(), x, config).to(device)
    safetensors.load_model(fresh, tmp_path / "model.safetensors")
    assert_same(fresh.state_dict(), model.state_dict())


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_transformers_renames_no_range_and_prepare_finds_them_again(shard_size, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_hidden_layers=1, **sizes)
    model = qat.prepare(transformers.ViTForImageClassification(config))
    batch = {"pixel_values": torch.randn(2, 3, 16, 16)}
    qat.calibrate(model, [batch])
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    again = qat.prepare(type(model).from_pretrained(tmp_path))
    assert_same(ranges(again), ranges(model))
    assert exported(again, batch) == exported(model, batch)


@pytest.mark.parametrize(
    ("config", "change"),
    [
        (qat.Config(weights="int4"), "weights='int4', not 'int8'"),
        (qat.Config(target="micro"), "target='micro', not 'reference'"),
        (qat.Config(rules=[qat.Rule(nn.Linear, weights="int4")]), "rules=.*<Linear>"),
    ],
)
def test_another_config_is_never_silent(config, change):
    state = trained(qat.prepare(small_cnn(), config=config), images()).state_dict()
    qat.prepare(small_cnn(), config=config).load_state_dict(state)
    with pytest.warns(qat.QatWarning, match=change):
        qat.prepare(small_cnn()).load_state_dict(state)


def with_activation(function):
    return Net(lambda m, x: function(m.dense(x)), dense=nn.Linear(4, 4))


@pytest.mark.parametrize("has_example", [True, False])
@pytest.mark.parametrize("saved", [nn.ReLU6(), nn.ELU(), lambda x: x.relu() * 2])
def test_a_range_that_matches_nothing_is_never_silent(saved, has_example):
    x = torch.randn(8, 4)
    state = calibrated(with_activation(copy.deepcopy(saved)), x).state_dict()
    other = qat.prepare(with_activation(torch.relu), x if has_example else None)
    with pytest.warns(qat.QatWarning, match="1 of the checkpoint's ranges.* match nothing"):
        other.load_state_dict(state), other(x)
    other(x)


def test_the_ranges_of_another_path_are_kept_quietly():
    def new():
        return with_activation(lambda x: x.relu() if x.dim() == 2 else x.abs())

    model, batches = qat.prepare(new()), [torch.randn(8, 4), torch.randn(8, 2, 4)]
    qat.calibrate(model, batches)
    fresh = qat.prepare(new(), batches[0])
    fresh.load_state_dict(model.state_dict())
    assert [exported(fresh, x) for x in batches] == [exported(model, x) for x in batches]


FAULTS = {
    "size mismatch": lambda state: state.update({"5.bias": torch.zeros(7)}),
    "Missing key": lambda state: state.pop("1.running_var"),
    "Unexpected key": lambda state: state.update({"9.weight": torch.zeros(1)}),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("is_float", [True, False])
@pytest.mark.parametrize("how", ["directly", "assigned", "through a parent"])
def test_a_refused_load_changes_nothing(model, fault, is_float, how):
    qat.freeze(model)
    before, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    state = (small_cnn() if is_float else calibrated(small_cnn(), 9 * images())).state_dict()
    FAULTS[fault](state)
    loader = model
    if how == "through a parent":
        loader, state = nn.Sequential(model), {f"0.{key}": x for key, x in state.items()}
    with pytest.raises(RuntimeError, match=fault):
        loader.load_state_dict(state, assign=how == "assigned")
    assert_same(model.state_dict(), before)
    assert list(map(id, model.parameters())) == list(map(id, parameters))


@pytest.mark.parametrize("forgiven_by", ["strict=False", "a hook"])
def test_a_load_with_unmatched_keys_that_is_not_refused_stands(model, forgiven_by):
    source = calibrated(small_cnn(), 9 * images())
    if forgiven_by == "a hook":
        model.register_load_state_dict_post_hook(lambda _, keys: keys.unexpected_keys.clear())
    model.load_state_dict({**source.state_dict(), "other": images()}, forgiven_by == "a hook")
    assert_same(model.state_dict(), source.state_dict())


def test_a_checkpoint_survives_averaging_and_16_bits(model):
    state, fresh = model.state_dict(), qat.prepare(small_cnn())
    fresh.load_state_dict({key: (0.3 * x + 0.7 * x).bfloat16() for key, x in state.items()})
    torch.testing.assert_close(ranges(fresh), ranges(model), rtol=2**-8, atol=0)


def test_a_pickle_names_one_module_of_the_library():
    config = qat.Config(rules=[qat.Rule("head", activations="int16")], range_estimator="learned")
    file, x = io.BytesIO(), torch.randn(2, 2, 5)
    torch.save(model := trained(qat.prepare(Stored(), x, config), x), file)
    archive = zipfile.ZipFile(file)
    (pickled,) = (archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))
    names = [text for code, text, _ in pickletools.genops(pickled) if code.name == "GLOBAL"]
    assert {name.split()[0] for name in names if name.startswith("qat")} == {"qat.pickling"}
    twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert type(twin.gru) is qat.nn.GRU
    assert_same(twin.state_dict(), model.state_dict())


def check_in_another_process(model, x, expected):
    assert model(x).equal(expected)


def test_a_prepared_model_goes_to_a_spawned_process(model):
    x, context = images(), torch.multiprocessing.get_context("spawn")
    arguments = model.eval(), x, model(x).detach()
    process = context.Process(target=check_in_another_process, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == 0
