"""Whole training steps on the Triton kernels, against plain PyTorch."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import qat
from qat.fastpaths.all_weights import AllWeights
from qat.kernels import fast_paths, layer_norm
from qat.kernels.fake_quant import fake_quantize
from tests.helpers import Net, randomize_norms

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter


def cnn():
    layers = nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2)
    return randomize_norms(nn.Sequential(*layers)), torch.randn(2, 2, 3, 3)


def residual():
    model = Net(lambda m, x: x + m.dense(m.norm(x)), norm=nn.LayerNorm(3), dense=nn.Linear(3, 3))
    return model, torch.randn(2, 3)


def recurrent(layer):
    return Net(lambda m, x: m.rnn(x)[0], rnn=layer), torch.randn(3, 1, 2)


@pytest.fixture
def taken(monkeypatch):
    """For each weight that a call asked for, whether it had been rounded ahead."""
    found, take = [], AllWeights.take

    def spy(*arguments):
        found.append((result := take(*arguments)) is not None)
        return result

    monkeypatch.setattr(AllWeights, "take", spy)
    return found


def step(model, x):
    model.zero_grad()
    y = model(x)
    y.square().sum().backward()
    return y, [p.grad for p in model.parameters()], model.state_dict()


def assert_next_step_is_plain(model, x, monkeypatch):
    twin = copy.deepcopy(model)
    with monkeypatch.context() as patch:
        patch.setattr(fast_paths, "ENABLED", False)
        expected = step(twin, x)
    torch.testing.assert_close(step(model, x), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("make", "weights", "count"),
    [
        (cnn, "int8", 2),
        (cnn, "int4", 2),
        (residual, "int8", 1),
        (lambda: recurrent(nn.LSTM(2, 2)), "int8", 2),
        (lambda: recurrent(nn.LSTM(2, 2, proj_size=1)), "int8", 3),
        (lambda: recurrent(nn.GRU(2, 2)), "int4", 2),
    ],
)
def test_one_launch_rounds_every_layer(gpu, make, weights, count, taken, monkeypatch):
    model, x = make()
    x, config = x.to(gpu), qat.Config(weights=weights, target="reference")
    qat.prepare(model.to(gpu), config=config)(x)
    for parameter in model.parameters():
        parameter.data.mul_(1.5)
    assert_next_step_is_plain(model, 2 * x, monkeypatch)
    assert taken[-count:] == [True] * count


@pytest.mark.parametrize("edit", ["data", "alias", "moved", "replaced"])
def test_a_weight_that_has_changed_is_rounded_as_it_now_is(gpu, edit, taken, monkeypatch):
    editing = []

    def forward(m, x):
        y = m.first(x)
        if editing and edit == "data":
            m.second.weight.data.neg_()
        elif editing and edit == "alias" and m is model:
            alias.neg_()
        elif editing and edit == "alias":
            m.second.weight.data.neg_()
        return m.second(y)

    model = Net(forward, first=nn.Linear(2, 2), second=nn.Linear(2, 2)).to(gpu)
    x, alias = torch.randn(3, 2, device=gpu), model.second.weight.data
    qat.prepare(model)(x)
    editing.append(True)
    if edit == "moved":
        model.second.weight.data = -alias
    elif edit == "replaced":
        model.second.weight = nn.Parameter(-alias)
    assert_next_step_is_plain(model, x, monkeypatch)
    assert taken[-2:] == [edit != "moved", False]


@pytest.mark.parametrize("since", [0, 1])
def test_a_weight_whose_data_forward_replaces_is_never_stale(gpu, since, taken, monkeypatch):
    def forward(m, x):
        if turn >= since:  # as a max-norm constraint is often written
            m.second.weight.data = m.second.weight.data.renorm(2, 0, 0.25)
        return m.second(m.first(x))

    model, turn = Net(forward, first=nn.Linear(2, 2), second=nn.Linear(2, 2)).to(gpu), 0
    qat.prepare(model)(x := torch.randn(3, 2, device=gpu))
    for turn in range(1, 4):
        model.second.weight.data.add_(turn)
        assert_next_step_is_plain(model, x, monkeypatch)
    assert taken[-2:] == [True, False]


def test_no_launch_reads_a_weight_that_is_offloaded_between_its_uses(gpu, taken, monkeypatch):
    def forward(m, x):
        x, m.second.weight.data = m.first(x), stored.clone()
        y, m.second.weight.data = m.second(x), stored[:0]
        return y

    model = Net(forward, first=nn.Linear(2, 2), second=nn.Linear(2, 2)).to(gpu)
    x, stored = torch.randn(3, 2, device=gpu), model.second.weight.data
    qat.prepare(model)
    rows, launch = [], fast_paths.gpu().round_layers
    monkeypatch.setattr(
        fast_paths.gpu(), "round_layers", lambda *a: rows.append(len(a[1][0])) or launch(*a)
    )
    with torch.no_grad():
        torch.testing.assert_close(model(x), model(x))
    assert (rows, taken[-2:]) == ([2], [True, False])


def test_weights_that_were_made_in_inference_mode(gpu):
    x = torch.randn(3, 2, device=gpu)
    with torch.inference_mode():
        model = qat.prepare(nn.Sequential(nn.Linear(2, 2)).to(gpu))
        torch.testing.assert_close(model(x), model(x))


def test_a_new_path_does_not_free_the_ranges_that_a_cuda_graph_writes(gpu, monkeypatch):
    class Branching(nn.Linear):
        def forward(self, x, further=False):
            return super().forward(x) * x if further else super().forward(x)

    model, x = qat.prepare(Branching(2, 2).to(gpu)), torch.randn(3, 2, device=gpu)
    with monkeypatch.context() as patch:
        patch.setattr("qat.quantizers.opening.is_capturing", lambda _: True)
        model(x)
    observer = model._qat.owner.observer
    written = [weakref.ref(each) for each in (observer.table, observer.windows)]
    with pytest.warns(qat.QatWarning, match="capture the step again") as caught:
        model(model(x, True), True)
    gc.collect()
    assert [each.category for each in caught].count(qat.QatWarning) == 1
    assert all(each() is not None and len(each()) < len(observer.table) for each in written)


@pytest.mark.parametrize("clip", [float("inf"), 30.0])
@pytest.mark.parametrize("size", [0.5, 9, 100, float("nan")])
def test_the_reach_of_a_cell(gpu, size, clip, monkeypatch):
    from qat.kernels.extremes import blank_rows
    from qat.ops.recurrent.cell_range import CONSTANTS, cell_reach

    cells = torch.randn(7, 20, 20).cumsum(0).mul(0.4).add(size).to(gpu)
    forgets = (1 - 0.02 * torch.rand(6, 20, 80, device=gpu))[..., 20:40]
    ys, bounds = torch.randn_like(cells[1:]), torch.full((3, 3), 128.0, device=gpu)
    rows = blank_rows(2, ys)
    fast_paths.gpu().observe_lstm(ys, cells[0], cells[1:], forgets, bounds, rows, clip, CONSTANTS)
    given = cells[0], cells[1:].clamp(-clip, clip), forgets, bounds[1, 2]
    of_large_cells = cell_reach(*(x.cpu() for x in given))
    monkeypatch.setattr(fast_paths, "ENABLED", False)
    (reach,) = cell_reach(*given)
    torch.testing.assert_close(of_large_cells[0], reach.cpu(), rtol=1e-6, atol=0, equal_nan=True)
    expected = torch.stack([torch.stack(ys.aminmax()), torch.stack(reach.aminmax())])
    torch.testing.assert_close(rows, expected, rtol=1e-6, atol=0, equal_nan=True)


def test_compiled_code_writes_only_to_tensors_that_a_cuda_graph_may_hold():
    from torch._dynamo.utils import get_static_address_type

    (model, x), inputs = cnn(), []
    torch.compiler.reset()
    compiled = torch.compile(
        qat.prepare(model, x), fullgraph=True, backend=lambda f, given: inputs.extend(given) or f
    )
    observer = model._qat.owner.observer
    compiled(x)
    tables = [each for each in inputs if each is observer.table or each is observer.windows]
    assert [get_static_address_type(each) for each in tables] == ["unguarded"] * 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_reduce_overhead_trains_in_cuda_graphs():
    from torch._dynamo.utils import counters

    model, x = cnn()
    x, twin = x.cuda(), copy.deepcopy(qat.prepare(model.cuda(), x.cuda()))
    torch.compiler.reset()
    counters.clear()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for factor in 1, 2, 3, 4, 0.5, 6:
        torch.compiler.cudagraph_mark_step_begin()
        found, expected = step(compiled, factor * x), step(twin, factor * x)
        torch.testing.assert_close(found[:2], expected[:2], rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-3)
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize(("width", "count"), [(5, 2), (1100, 1), (16, 0)])
def test_layer_norm_and_its_first_two_derivatives(gpu, width, count):
    leaves = [torch.randn(s, device=gpu, requires_grad=True) for s in [(2, 3, width), width, width]]
    x, *parameters = leaves = leaves[: 1 + count]
    parameters += [None] * (2 - count)
    qparams, results = torch.tensor([0.5, -2, 3], device=gpu), []
    assert layer_norm.serves(x, parameters, qparams)
    for y, min_max in (
        layer_norm.fake_quantize_layer_norm(x, parameters, 1e-3, qparams, None),
        fake_quantize(nn.functional.layer_norm(x, (width,), *parameters, 1e-3), qparams),
    ):
        slopes = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        results.append((y, min_max, slopes, torch.autograd.grad(slopes[0].square().sum(), x)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
