import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.utils.checkpoint import checkpoint

import qat
from qat.model import state
from qat.targets import TARGETS
from qat.tflite.reader import parse
from qat.tuning import matrices, rounding
from tests.helpers import Net, assert_exact, randomize_norms, snr_db, trained


def loud_channels():
    """A residual block whose stream has two channels far louder than the rest, as BERT's has."""
    model = Net(
        lambda m, x: m.head((y := m.first(x)) + m.down(m.up(y).relu())),
        first=nn.Linear(16, 16),
        up=nn.Linear(16, 32),
        down=nn.Linear(32, 16),
        head=nn.Linear(16, 8),
    )
    with torch.no_grad():
        model.first.weight[:2] *= 60
        model.up.weight[:, :2] /= 60
        model.head.weight[:, :2] /= 60
    return model.eval()


def correlated(*shape):
    """Channels, on the second axis, that move together, as those of real features do."""
    mixing = torch.randn(shape[1], 3, generator=torch.Generator().manual_seed(1))
    x = torch.einsum("cf,nf...->nc...", mixing, torch.randn(shape[0], 3, *shape[2:]))
    return x + 0.1 * torch.randn(shape) + 0.5


def tuned(model, batches, config=None, **options):
    report = qat.tune(qat.prepare(model, config=config), batches, progress=False, **options)
    return model, report


@pytest.mark.parametrize("target", ["reference", "portable"])
def test_loud_channels_are_evened_out_and_the_layers_stay_int8(target):
    model, batches, x = loud_channels(), torch.randn(512, 16).split(128), torch.randn(64, 16)
    expected = model(x)
    _, report = tuned(model, iter(batches), qat.Config(target=target))
    assert report.before_db < 18 < 25 < report.after_db
    assert snr_db(model(x), expected) > 24

    nodes = parse(assert_exact(model, x)).graph(TARGETS[target]).nodes
    layers = [n for n in nodes if n.operator.code in ("CONV_2D", "FULLY_CONNECTED")]
    assert [(n.inputs[0].dtype, n.inputs[1].dtype) for n in layers] == [("int8", "int8")] * 4


def test_the_choices_are_stored_and_training_goes_on_from_them():
    x = torch.randn(256, 16)
    model, _ = tuned(loud_channels(), [x])
    expected = model(x)
    for example in None, x:
        other = qat.prepare(loud_channels(), example)
        other.load_state_dict(model.state_dict())
        assert other(x).equal(expected)
    assert copy.deepcopy(model)(x).equal(expected)
    assert snr_db(model.train()(x), expected) > 33
    before = model.first.weight.clone()
    assert_exact(trained(model, x), x)
    assert not model.first.weight.equal(before)


INT4 = {
    "convolutions": (
        lambda: nn.Sequential(
            nn.Conv2d(8, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 8, 2, stride=2, dilation=2, groups=2),
        ),
        (16, 8, 8, 8),
    ),
    "dense": (lambda: nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8)), (256, 64)),
    "recurrent": (lambda: Net(lambda m, x: m.rnn(x.mT)[0], rnn=nn.GRU(24, 16)), (12, 24, 16)),
}


@pytest.mark.parametrize("name", INT4)
def test_int4_errors_cancel_on_new_data(name):
    make, shape = INT4[name]
    model, x, config = (
        randomize_norms(make()).eval(),
        correlated(*shape),
        qat.Config(weights="int4"),
    )
    batches, expected = [correlated(*shape) for _ in range(4)], model(x)
    expected = expected.detach()
    plain = qat.prepare(copy.deepcopy(model), config=config)
    qat.calibrate(plain, batches, check=False)
    _, report = tuned(model, batches, config, snr_db=0)
    assert report.rounded == 2
    assert snr_db(model(x), expected) > snr_db(plain(x), expected) + 3
    assert_exact(model, x)


def residual_blocks(count):
    def forward(m, x):
        for block in m.blocks:
            x = x + block(x)
        return x

    layers = (
        (nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 16), nn.BatchNorm1d(16)) for _ in range(count)
    )
    blocks = nn.ModuleList(nn.Sequential(*each) for each in layers)
    return randomize_norms(Net(forward, blocks=blocks)).eval()


@pytest.mark.parametrize(("most_stages", "gain_db"), [(24, 1), (3, 0)])
def test_later_layers_make_up_for_earlier_ones(monkeypatch, most_stages, gain_db):
    model, batches, x = residual_blocks(3), [correlated(1024, 16)], correlated(256, 16)
    config, found = qat.Config(weights="int4", activations="int16"), []
    for stages in 1, most_stages:
        monkeypatch.setattr(matrices, "_MOST_STAGES", stages)
        found.append(snr_db(tuned(copy.deepcopy(model), batches, config, snr_db=0)[0](x), model(x)))
    assert found[1] > found[0] + gain_db


def test_int4_weights_are_rounded_under_the_gains_around_them():
    model, batches, x = loud_channels(), [correlated(1024, 16)], correlated(64, 16)
    expected = model(x)
    _, report = tuned(model, batches, qat.Config(weights="int4"), snr_db=35)
    assert report.equalized >= 3
    assert snr_db(model(x), expected) > 19
    rounded = loud_channels()
    rounded.load_state_dict({name: model.state_dict()[name] for name in rounded.state_dict()})
    assert snr_db(model(x), rounded(x)) > 30  # so they lie on the file's levels
    assert_exact(model, x)


def test_a_head_with_fewer_examples_than_inputs_keeps_int8():
    body = nn.Conv1d(8, 96, 8), nn.ReLU(), nn.Conv1d(96, 96, 1), nn.AdaptiveAvgPool1d(1)
    model = nn.Sequential(*body, nn.Flatten(), nn.Linear(96, 12)).eval()
    model = tuned(model, [torch.randn(16, 8, 40)], qat.Config(weights="int4"), snr_db=60)[0]
    types = [layer.weight_dtype for layer in qat.summary(model).layers if layer.weight_dtype]
    assert types == ["int4", "int4", "int8"]


def test_a_small_layer_that_int4_ruins_keeps_int8_unless_a_rule_says_otherwise():
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64)).eval()

    x, config = torch.randn(256, 4), qat.Config(weights="int4")
    ruled = qat.Config(weights="int4", rules=[qat.Rule("0", weights="int4")])
    assert tuned(make(), [x], ruled, snr_db=35)[1].int8_layers == 0
    model, report = tuned(make(), [x], config, snr_db=35)
    assert (report.int8_layers, report.rounded) == (1, 2)
    types = [layer.weight_dtype for layer in qat.summary(model).layers if layer.weight_dtype]
    assert types == ["int8", "int4", "int4"]
    other = qat.prepare(make(), config=config)
    other.load_state_dict(model.state_dict())
    assert other(x).equal(model(x))
    assert_exact(other, x)


def test_no_step_traces_the_model_for_each_batch():
    counts, x = [], correlated(64, 16)
    for batches in 4, 8:
        with mock.patch.object(state, "trace", wraps=state.trace) as trace:
            tuned(residual_blocks(1), [x] * batches, qat.Config(weights="int4"), snr_db=0)
        counts.append(trace.call_count)
    assert 0 < counts[1] == counts[0]


def test_every_step_runs_on_the_models_device(device):
    model, x = loud_channels().to(device), correlated(256, 16).to(device)
    expected = model(x)
    _, report = tuned(model, [x], qat.Config(weights="int4"), snr_db=35)
    assert min(report.rounded, report.widened, report.equalized) > 0
    assert snr_db(model(x), expected) > 19


@pytest.mark.parametrize("rows", [12, 32])
def test_a_few_rows_do_not_make_it_worse_on_new_data(rows):
    model = Net(lambda m, x: (m.layer(x) * 5).softmax(1), layer=nn.Linear(16, 200)).eval()
    batches, x = [torch.randn(rows, 16)], torch.randn(500, 16)
    expected, plain = model(x), qat.prepare(copy.deepcopy(model))
    qat.calibrate(plain, batches, check=False)
    assert tuned(model, batches, snr_db=40)[1].widened
    assert snr_db(model(x), expected) > snr_db(plain(x), expected)


@pytest.mark.parametrize("size", [64, 8])
def test_quiet_examples_count_as_much_as_loud_ones(size):
    model = Net(lambda m, x: m.layer(x * x.abs()), layer=nn.Linear(16, 16, bias=False)).eval()
    x = torch.randn(64, 16) * torch.logspace(0, -0.7, 64)[:, None]
    expected, plain = model(x), qat.prepare(copy.deepcopy(model))
    qat.calibrate(plain, [x], check=False)
    assert snr_db(plain(x), expected) > 25 > snr_db(plain(x)[-8:], expected[-8:]) + 10
    report = tuned(model, x.split(size))[1]
    assert report.before_db < 22


def test_a_model_that_is_near_float_is_only_calibrated():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).eval(), torch.randn(64, 8)
    plain = qat.prepare(copy.deepcopy(model))
    qat.calibrate(plain, [x])
    _, report = tuned(model, [x])
    assert (report.rounded, report.widened, report.equalized) == (0, 0, 0)
    assert model(x).equal(plain(x))


def test_a_step_that_does_not_help_is_taken_back():
    model, x = nn.Linear(8, 8, bias=False).eval(), torch.randn(64, 8)
    model.weight.data = torch.randint(-6, 7, (8, 8)).float().fill_diagonal_(7)
    before = model.weight.clone()
    _, report = tuned(model, [x], qat.Config(weights="int4"), snr_db=0)
    assert report.after_db == report.before_db
    assert model.weight.equal(before)


def test_a_failed_call_leaves_the_earlier_choices():
    x = torch.randn(64, 16)
    model, report = tuned(loud_channels(), [x])
    expected = model(x)
    with pytest.raises(qat.QatError, match="batches is empty"):
        qat.tune(model, [], progress=False)
    assert report.equalized
    assert model(x).equal(expected)


@pytest.mark.parametrize("was_tuned", [False, True])
def test_an_interrupted_call_takes_everything_back(monkeypatch, was_tuned):
    x, config = torch.randn(64, 16), qat.Config(weights="int4")
    model = qat.prepare(loud_channels(), x, config)
    if was_tuned:
        qat.tune(model, [x], progress=False)
    before = copy.deepcopy(trained(model, x, steps=1).state_dict())
    monkeypatch.setattr(rounding, "_scales", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        qat.tune(model, [3 * x], progress=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_second_call_forgets_the_first_ones_batches():
    x = torch.randn(128, 16)
    model, _ = tuned(loud_channels(), [255 * x])
    assert qat.tune(model, [x], progress=False).after_db > 25


def test_a_tuned_copy_keeps_its_ranges_when_its_source_gets_others():
    x, source = correlated(128, 16), qat.prepare(loud_channels(), config=qat.Config(weights="int4"))
    model = copy.deepcopy(source)
    assert qat.tune(model, [x], progress=False).rounded
    expected = model(x)
    qat.calibrate(source, [9 * x], check=False)
    assert model(x).equal(expected)


def test_a_first_batch_of_silence_is_not_the_one_that_is_judged():
    x = torch.randn(64, 8)
    _, report = tuned(nn.Linear(8, 8, bias=False), [0 * x, x])
    assert 30 < report.after_db < 60


def overwriting(m, x):
    product = (y := m.body(x)) * y.sigmoid()
    return product + y.mul_(2)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: torch.no_grad()(m.body)(x),
        lambda m, x: checkpoint(m.body, x + 1, use_reentrant=True),
        overwriting,
    ],
)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_noisy_tensors_are_found_where_no_gradient_comes(forward):
    _, report = tuned(Net(forward, body=loud_channels()), [torch.randn(128, 16)])
    assert report.after_db > report.before_db + 8


def test_a_checkpoint_that_has_lost_the_choices_is_refused():
    x = torch.randn(128, 16)
    state = get_model_state_dict(tuned(loud_channels(), [x])[0])
    other = qat.prepare(loud_channels(), x)
    with pytest.raises(qat.QatError, match="tune's choices"):
        other.load_state_dict({key: state[key] for key in other.state_dict()})
