"""What a call costs on the simulated CUDA device. `test_launches.py` runs this in a new process."""

import copy

import pytest
import torch
from torch import nn

import qat
from qat.kernels import fast_paths
from tests.helpers import Net, assert_exact, calibrated, randomize_norms, trained
from tests.simulated_cuda import bookkeeping, count_model, counting, interpreting, no_launch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter


def cnn(depth):
    blocks = [
        layer
        for groups in [1, 2] * depth
        for layer in (nn.Conv2d(2, 2, 3, 1, 1, groups=groups), nn.BatchNorm2d(2), nn.ReLU())
    ]
    model = nn.Sequential(*blocks, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 2))
    return randomize_norms(model).cuda(), torch.randn(2, 2, 4, 4, device="cuda")


def recurrent(kind, steps):
    model = Net(lambda m, x: m.rnn(x)[0], rnn=kind(2, 1))
    return model.cuda(), torch.randn(steps, 1, 2, device="cuda")


def costs(model, x, config=None):
    """The launches of `eval()`, and its waits."""
    calibrated(model.cpu(), x.cpu(), config=config).cuda()
    with torch.no_grad(), interpreting(bookkeeping):
        model(x)
        with counting() as evaluation:
            model(x)
    return evaluation.kernels.total(), evaluation.waits.total()


@pytest.mark.parametrize(
    ("name", "most_in_a_step", "most_in_eval"),
    [
        ("DS-CNN", lambda plain: 1.25 * plain, lambda plain: 2 * plain),
        ("MobileNetV2", lambda plain: 1.25 * plain, lambda plain: 2 * plain),
        ("Transformer", lambda plain: 1.8 * plain, lambda plain: 3 * plain),
        ("LSTM", lambda plain: plain + 25, lambda _: 15),
        ("GRU", lambda plain: plain + 25, lambda _: 15),
    ],
)
def test_few_more_launches_than_float_and_few_waits(name, most_in_a_step, most_in_eval):
    if name in ("MobileNetV2", "Transformer"):
        pytest.importorskip("torchvision")
    (step, evaluation), plain = count_model(name), count_model(name, "float")
    assert 0 < step.kernels.total() <= most_in_a_step(plain[0].kernels.total())
    assert 0 < evaluation.kernels.total() <= most_in_eval(plain[1].kernels.total())
    assert (step.waits.total(), evaluation.waits.total()) == (0, 2)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_longer_sequence_adds_nothing(kind):
    assert costs(*recurrent(kind, 2)) == costs(*recurrent(kind, 4))
    steps = []
    for length in 2, 4:
        model, x = recurrent(kind, length)
        with interpreting(no_launch):
            qat.prepare(model)(x)
            with counting() as step:
                model(x).sum().backward()
        steps.append(step.kernels)
    assert steps[0] == steps[1]


def test_softmax_and_layer_norm_add_no_wait():
    model = nn.Sequential(nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 2), nn.Softmax(-1))
    assert costs(model.cuda(), torch.randn(1, 3, 4, device="cuda"))[1] == 2


def test_sliced_weights_add_no_wait():
    model = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    assert costs(model.cuda(), torch.randn(2, 3, 4, device="cuda"))[1] == 2


def test_scales_that_lowering_moves_add_no_wait():
    model = Net(lambda m, x: m.head((m.a(x) + x).mean(1)), a=nn.Linear(2, 2), head=nn.Linear(2, 2))
    x, config = torch.randn(2, 3, 2, device="cuda"), qat.Config(target="portable")
    assert costs(model.cuda(), x, config)[1] == 2


def test_eval_equals_the_runtime_and_the_cpu():
    model, x = cnn(1)
    trained(qat.prepare(model), x, steps=1)
    assert_exact(model, x)
    with torch.no_grad():
        assert model(x).cpu().equal(copy.deepcopy(model).cpu()(x.cpu()))


@pytest.mark.parametrize("is_inside", [False, True])
def test_eval_sees_a_weight_that_was_edited_through_data(is_inside):
    factor = [1.0]

    def forward(m, x):
        y = m.first(x)
        if is_inside:
            m.second.weight.data.mul_(factor[0])
        return m.second(y)

    model = Net(forward, first=nn.Linear(2, 2), second=nn.Linear(2, 2)).cuda()
    x = torch.randn(4, 2, device="cuda")
    with torch.no_grad():
        before = calibrated(model, x)(x)
        if is_inside:
            factor[0] = -1.0
        else:
            model.second.weight.data.neg_()
        after, factor[0] = model(x), 1.0
        assert not after.equal(before)
        assert after.equal(copy.deepcopy(model)(x))


def test_nan_stays_in_its_row_in_eval():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).cuda()
    x = torch.randn(3, 2, device="cuda")
    with torch.no_grad():
        calibrated(model, x)(x)
        x[1, 0] = torch.nan
        assert model(x).isnan().any(1).tolist() == [False, True, False]


def test_without_triton_the_plain_path_runs(monkeypatch):
    monkeypatch.setattr(fast_paths, "_triton_runs", lambda _: False)
    for model, x in cnn(1), recurrent(nn.LSTM, 2):
        with counting() as counts:
            assert_exact(trained(qat.prepare(model), x, steps=1), x)
        assert not [name for _, name in counts.kernels if name.startswith("triton")]
