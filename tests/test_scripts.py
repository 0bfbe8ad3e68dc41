"""Training scripts as people write them."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, update_bn
from torch.utils.checkpoint import checkpoint_sequential
from torch.utils.data import DataLoader, TensorDataset

import qat
from tests.helpers import Net, assert_exact, exported, images, ranges, small_cnn, trained


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def step(model, optimizer, x):
    optimizer.zero_grad()
    model.train()(x).square().mean().backward()
    optimizer.step()


def reloaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_an_optimizer_made_before_prepare_trains_every_parameter():
    early, x = small_cnn(), images()
    late, optimizer = qat.prepare(copy.deepcopy(early)), torch.optim.SGD(early.parameters(), 0.01)
    qat.prepare(early)
    for _ in range(3):
        step(early, optimizer, x)
    assert exported(early) == exported(trained(late, x))


def through_parameters(average, model):
    with torch.no_grad():
        for own, other in zip(average.parameters(), model.parameters(), strict=True):
            own.lerp_(other, 0.5)


def through_data(average, model):
    for own, other in zip(average.parameters(), model.parameters(), strict=True):
        own.data.mul_(0.5).add_(other.data, alpha=0.5)


def through_state_dicts(average, model):
    for own, other in zip(average.state_dict().values(), model.state_dict().values(), strict=False):
        own.copy_(0.5 * own + 0.5 * other)


AVERAGES = {
    "SWA": (AveragedModel, AveragedModel.update_parameters),
    "EMA with buffers": (
        lambda m: AveragedModel(m, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True),
        AveragedModel.update_parameters,
    ),
    "parameters": (copy.deepcopy, through_parameters),
    "data": (copy.deepcopy, through_data),
    "state_dict": (copy.deepcopy, through_state_dicts),
}


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("kind", AVERAGES)
def test_an_average_follows_the_ranges(kind, steps_before):
    (make, update), x = AVERAGES[kind], images()
    model = trained(qat.prepare(small_cnn()), x, steps=steps_before)
    average = make(model)
    for gain in 2, 4:
        for _ in range(2):
            update(average, trained(model, gain * x, steps=1))
        content = exported(average)
        assert_same(ranges(getattr(average, "module", average)), ranges(model))
    assert content != exported(model)
    assert_exact(average, x)


@pytest.mark.parametrize("compiled", [False, True])
def test_evaluating_an_average_is_enough_to_bring_it_up_to_date(compiled):
    torch.compiler.reset()
    x = torch.randn(8, 4)
    model = trained(qat.prepare(nn.Linear(4, 2)), x)
    average = copy.deepcopy(model).eval()
    run = torch.compile(average, fullgraph=True, backend="aot_eager") if compiled else average
    with torch.no_grad():
        before = run(x)
    trained(model, 5 * x)
    with torch.no_grad():
        assert run(x).equal(before)
        for own, other in zip(average.parameters(), model.parameters(), strict=True):
            own.copy_(other)
        assert run(x).equal(model.eval()(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_a_snapshot_stays_as_it_was(dtype):
    model = trained(qat.prepare(small_cnn()), images())
    best, before = copy.deepcopy(model).to(dtype), ranges(model)
    trained(model, 5 * images())
    assert_same(ranges(best), before)
    assert_same(ranges(best.float()), before)


@pytest.mark.parametrize(
    "act",
    [
        lambda m: trained(m, images()),
        lambda m: update_bn([images()], m),
        lambda m: qat.calibrate(m, [images()]),
        lambda m: m.load_state_dict(trained(qat.prepare(small_cnn()), images()).state_dict()),
        lambda m: qat.freeze(m) or m[0].weight.data.mul_(2),
    ],
    ids=["train", "update_bn", "calibrate", "load", "freeze"],
)
def test_a_copy_keeps_ranges_of_its_own(act):
    model = trained(qat.prepare(small_cnn()), images())
    twin = copy.deepcopy(model)
    through_data(twin, trained(model, images()))
    act(twin)
    trained(model, 100 * images(), steps=1)
    assert ranges(twin)["input input"][1] < 10 < ranges(model)["input input"][1]


def test_a_model_and_its_average_that_are_copied_together_stay_a_pair():
    model = qat.prepare(small_cnn())
    model, average = copy.deepcopy([model, copy.deepcopy(model)])
    through_data(average, trained(model, images()))
    assert_same(ranges(average), ranges(model))


@pytest.mark.parametrize("stop", [1, 3])
def test_a_resumed_run_equals_an_uninterrupted_one(stop):
    def start():
        model = qat.prepare(nn.Sequential(nn.Dropout(0.2), small_cnn()))
        return model, torch.optim.Adam(model.parameters()), AveragedModel(model)

    def go(model, optimizer, average, steps):
        for index in steps:
            if index == 2:
                qat.freeze(model, ranges=False)
            step(model, optimizer, images() * (index + 1))
            average.update_parameters(model)
        return exported(model), exported(average)

    whole = start()
    go(*whole, range(stop))
    states, random = reloaded(([part.state_dict() for part in whole], torch.get_rng_state()))
    expected, resumed = go(*whole, range(stop, 5)), start()
    for part, state in zip(resumed, states, strict=True):
        part.load_state_dict(state)
    torch.set_rng_state(random)
    assert go(*resumed, range(stop, 5)) == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_scaler_that_overflows_at_first(dtype, device):
    model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
    model, x = qat.prepare(model.to(device)), torch.randn(32, 6, device=device)
    labels, optimizer = (x[:, 0] > 0).long(), torch.optim.Adam(model.parameters(), 0.05)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**24)
    for _ in range(30):
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype):
            logits = model(x)
            loss = F.cross_entropy(logits, labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert logits.dtype == dtype
    assert (scaler.get_scale() < 2**24) == (dtype == torch.float16)
    assert model.eval()(x).argmax(1).equal(labels)
    assert_exact(model, x)


@pytest.mark.parametrize("segments", [1, 2])
def test_accumulation_counts_each_batch_once_also_with_checkpointing(segments):
    body = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.Linear(4, 2))
    saving = Net(lambda m, x: checkpoint_sequential(m.a, segments, x, use_reentrant=False), a=body)
    plain = qat.prepare(Net(lambda m, x: m.a(x), a=copy.deepcopy(body)))
    batches = [torch.randn(8, 4) * gain for gain in (1, 2, 3)]
    qat.prepare(saving)
    sum(plain(x).square().sum() for x in batches).backward()
    for x in batches:
        saving(x).square().sum().backward()
    assert {int(row[2]) for row in ranges(saving).values()} == {3}
    assert_same(ranges(saving), ranges(plain))
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (saving, plain)))


def test_compiling_makes_one_graph_and_then_no_more():
    torch.compiler.reset()
    graphs, x = [], images()
    model = qat.prepare(small_cnn(), x)
    twin = copy.deepcopy(model)
    twin[0].register_forward_hook(lambda *_: None)  # keeps the layout and kernels that are traced
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    trained(compiled, x, steps=2)
    count = len(graphs)
    trained(compiled, x, steps=2)
    assert 0 < count == len(graphs) <= 2  # the first call starts the ranges
    assert exported(compiled, x) == exported(trained(twin, x, steps=4), x)


@pytest.mark.parametrize(
    "change", [{"dtype": torch.float64}, {"memory_format": torch.channels_last}]
)
def test_to_changes_no_range_and_no_file(change, device):
    x = images()
    model = trained(qat.prepare(small_cnn()), x)
    before, content = ranges(model), exported(model)
    model.to(device, **change)
    assert_same({name: row.cpu() for name, row in ranges(model).items()}, before)
    assert exported(model.to("cpu", torch.float32)) == content
    trained(model.to(device, **change), x.to(device, **change))
    assert {int(row[2]) for row in ranges(model).values()} == {6}


def test_a_first_call_and_a_copy_under_inference_mode_do_not_hinder_training():
    model, x = small_cnn(), images()
    twin = qat.prepare(copy.deepcopy(model))
    qat.calibrate(twin, [x])
    average = copy.deepcopy(qat.prepare(model)).eval()
    with torch.inference_mode():
        qat.calibrate(model, [x.clone()])
        model.eval()(x.clone())
    for _ in range(2):
        through_data(average, trained(model, x, steps=1))
        with torch.inference_mode():
            average(x)
    assert exported(model) == exported(trained(twin, x, steps=2))
    assert_same(ranges(average), ranges(model))


def test_data_parallel_runs_on_one_device_and_refuses_to_replicate():
    wrapper, x = nn.DataParallel(small_cnn()), images()
    wrapper.device_ids = []
    assert_exact(trained(qat.prepare(wrapper.cpu()), x), x)
    with pytest.raises(qat.QatError, match="Use DistributedDataParallel"):
        wrapper.module._replicate_for_data_parallel()  # what `replicate` asks of each module


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("whole", [False, True], ids=["inner model", "LightningModule"])
def test_lightning_fits_validates_and_resumes(whole, tmp_path):
    lightning = pytest.importorskip("lightning")
    x = images(16)
    loader = DataLoader(TensorDataset(x, torch.randint(5, (16,))), 8)

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(1)
            self.net = small_cnn()
            qat.prepare(self if whole else self.net)

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("loss", self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    def fit(epochs, **options):
        quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            default_root_dir=tmp_path,
            **dict.fromkeys(quiet, False),
        )
        trainer.fit(task := Task(), loader, loader, **options)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return (task if whole else task.net), trainer.callback_metrics["loss"]

    (_, first_loss), (model, loss) = fit(1), fit(3)
    assert loss < first_loss
    assert {int(row[2]) for row in ranges(model).values()} == {6}
    content = assert_exact(model, x)
    assert exported(fit(3, ckpt_path=tmp_path / "1.ckpt")[0], x) == content
    loaded = Task.load_from_checkpoint(tmp_path / "3.ckpt")
    assert exported(loaded if whole else loaded.net, x) == content
