"""Functions that have no op of their own: tables, decompositions and float."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import qat
from qat.core.fallbacks import FALLBACKS
from tests.helpers import (
    Net,
    assert_exact,
    calibrated,
    check_model,
    exported,
    litert_outputs,
    on_int8_levels,
    op_counts_but_reshapes,
    ranges,
    snr_db,
    trained,
)


def data(*shape):
    return on_int8_levels(torch.randn(*shape or (3, 4, 6, 6)))


def of(function):
    return Net(lambda _, x: function(x))


def weights(*shape):
    return nn.Parameter(torch.randn(shape))


def assert_near_float(model, x, decibels, **settings):
    """In `eval()`, which equals the file, and in training, with finite gradients."""
    expected = copy.deepcopy(model).eval()(x.clone())
    content = assert_exact(calibrated(model, x, config=qat.Config(**settings)), x)
    assert snr_db(model(x), expected) > decibels
    result = model.train()(given := x.clone().requires_grad_())
    assert snr_db(result, expected) > decibels
    result.square().sum().backward()
    assert given.grad.isfinite().all()
    return content


ELEMENTWISE = {
    "erf": torch.erf,
    "sin": torch.sin,
    "cube": lambda x: x**3,
    "power of two": lambda x: 2**x,
    "softplus": lambda x: F.softplus(x, 2),
    "mish": F.mish,
    "selu": F.selu,
    "elu with alpha": lambda x: F.elu(x, 0.3),
    "softsign": F.softsign,
    "logsigmoid": F.logsigmoid,
    "floor": torch.floor,
    "sign": torch.sign,
    "remainder": lambda x: x % 1.5,
    "atan": torch.arctan,
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_an_elementwise_function_is_one_table(name):
    content = check_model(of(ELEMENTWISE[name]), data(), steps=0.51)
    assert op_counts_but_reshapes(content) == {"CAST": 1, "ADD": 1, "GATHER": 1}


@pytest.mark.parametrize("function", [torch.erf, torch.floor, lambda x: (x * x + 0.1).log10()])
def test_a_table_in_int16(function):
    assert_near_float(of(function), data(), 60, activations="int16", target="micro")


def test_spellings_of_a_function_give_one_file():
    x, spellings = data(), [torch.erf, torch.special.erf, lambda x: x.clone().erf_()]
    assert len({exported(calibrated(of(each), x), x) for each in spellings}) == 1


@pytest.mark.parametrize(
    "function", [lambda x: x.tanh().acos(), lambda x: x.relu() ** 0.3, lambda x: x.abs().log1p()]
)
def test_an_input_that_is_rounded_to_the_edge_of_the_domain_trains(function):
    assert_near_float(of(function), 2 * data(), 25)


def test_a_logarithm_of_what_rounds_to_zero_keeps_its_range():
    x = data()
    model = calibrated(of(lambda x: (x * x + 1e-4).log10()), x)
    for _ in range(20):
        result = model.train()(x)
    assert result.min() < -3.9
    assert snr_db(result, model.eval()(x)) > 30


def test_a_learned_exponent_trains_and_its_table_follows():
    model = Net(lambda m, x: x.clamp(min=1e-6).pow(m.p), p=nn.Parameter(torch.tensor([1.5])))
    x = data()
    before = calibrated(model, x)(x)
    trained(model, x)
    assert model.p < 1.5
    assert not model.eval()(x).equal(before)
    assert_exact(model, x)


def accumulating(x):
    y = x * 2
    y.addcmul_(x, x, value=0.5)
    return y + 1


DECOMPOSED = {
    "addcdiv": lambda x: torch.addcdiv(x, x, x.abs() + 1),
    "in place": accumulating,
    "alpha": lambda x: torch.add(x, x.mT, alpha=2),
    "glu": lambda x: F.glu(x, 1),
    "lerp": lambda x: torch.lerp(x, x.mT, 0.3),
    "logsumexp": lambda x: x.logsumexp(1),
    "cosine_similarity": lambda x: F.cosine_similarity(x, x.mT),
    "cdist": lambda x: torch.cdist(x, x.mT),
    "tensordot": lambda x: torch.tensordot(x, x, ([2, 3], [2, 3])),
    "rot90": lambda x: x.rot90(1, (2, 3)),
    "tril": torch.tril,
    "aminmax": lambda x: x.aminmax(dim=1).max,
    "trace": lambda x: x[0, 0].trace() + x[..., :4].diagonal(-1, 3, 1),
    "scatter_add": lambda x: x.scatter_add(1, torch.zeros(x.shape, dtype=torch.long), x),
    "index_add": lambda x: x.index_add(1, torch.tensor([0, 0, 1, 2]), x),
    "computed weights": lambda x: F.linear(x, x[0, 0], x[0, 1, 0]),
    "a 1-norm": lambda x: F.normalize(x, 1),
}


@pytest.mark.parametrize("name", DECOMPOSED)
def test_a_function_is_decomposed(name):
    assert_near_float(of(DECOMPOSED[name]), data(), 33)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.median(1).values,
        lambda x: torch.zeros_like(x).scatter_(1, *x.topk(2, 1)[::-1]),
        lambda x: F.max_unpool2d(*F.max_pool2d(x, (2, 3), return_indices=True), (2, 3)),
    ],
)
def test_functions_that_pick_by_value(function):
    without_ties = (torch.randperm(256)[:192].view(2, 4, 4, 6) - 128.0).clamp(-127, 126)
    without_ties[0, 0, 0, :2] = torch.tensor([-128, 127])
    check_model(of(function), without_ties, steps=0.51)


def test_a_float_mask_may_go_through_a_function_that_has_a_fallback():
    model = Net(lambda _, x, mask: (x + (mask % 2).tril() * -1e9).softmax(-1))
    x, mask = data(2, 4, 4), torch.randint(4, (2, 4, 4)).float()
    mask[..., 0] = 0
    assert_exact(calibrated(model, x, mask), x, mask.flip(0))


def test_the_compiler_follows_fallbacks():
    model = Net(lambda m, x: F.selu(F.glu(m.a(x).erf()), True).std(1), a=nn.Linear(4, 8))
    qat.freeze(trained(qat.prepare(model), x := data(8, 4)))
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for rows in x, x[:5]:
        assert compiled(rows).equal(model(rows))


def test_a_table_in_place_through_a_view():
    def forward(x):
        y = x * 2
        y[:, :2].erf_()
        return y

    assert_near_float(of(forward), data(), 33)


def test_a_fallback_that_fails_matters_only_on_the_way_to_an_output(monkeypatch):
    def forward(m, x):
        m.spread = x.logsumexp(1)
        return m.spread if m.returns_it else x.relu()

    broken = FALLBACKS[torch.Tensor.logsumexp]._replace(body=lambda *_: [][0])
    monkeypatch.setitem(FALLBACKS, torch.Tensor.logsumexp, broken)
    qat.prepare(Net(forward, returns_it=False), data())
    with pytest.raises(IndexError) as caught:
        qat.prepare(Net(forward, returns_it=True), data())
    assert "fault in exact-qat" in caught.value.__notes__[0]


def test_constants_keep_their_size_and_the_batch_may_change():
    model = Net(lambda m, x: torch.addcmul(m.b, m.w, x), w=weights(4, 1, 1), b=weights(4, 1, 1))
    trained(qat.prepare(model), x := data(64, 4, 6, 6))
    assert len(assert_exact(model, x)) < 4000
    assert_exact(model, x[:1])


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhid,bhjd->bhij", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij, ...jk", [(2, 1, 4, 5), (3, 5, 2)]),
        ("abcij,abcjk->kabci", [(2, 3, 2, 4, 5), (2, 1, 2, 5, 3)]),
        ("bi,bj,bk->ijk", [(4, 3), (4, 2), (4, 5)]),
        ("bchw->wb", [(2, 3, 4, 5)]),
    ],
)
def test_einsum(equation, shapes):
    check_model(Net(lambda _, *x: torch.einsum(equation, *x)), *[data(*s) for s in shapes], steps=3)


def test_einsum_with_weights_is_a_dense_layer_at_any_batch_size():
    model = Net(lambda m, x: torch.einsum("oc,btc->bto", m.w, x), w=weights(3, 6))
    content = check_model(model, x := data(4, 5, 6))
    assert op_counts_but_reshapes(content).keys() <= {"FULLY_CONNECTED", "CONV_2D"}
    assert_exact(model, x[:1])


def test_a_bias_that_a_layer_computes_is_added_to_the_scores():
    def attend(m, x):
        return F.scaled_dot_product_attention(x, x, x, m.bias(x))

    assert_near_float(Net(attend, bias=nn.Linear(6, 6)), data(), 28)


def test_a_loss_and_what_only_training_runs_keep_pytorchs_values():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = nn.Linear(4, 4)

        def forward(self, x, labels):
            y = self.a(x).erf()
            if self.training:
                self.penalty = y.std() + F.cosine_similarity(y, y.flip(0)).sum()
            return y, (y * labels).erf().sum() + self.a.weight.erf().sum()

    model, x, labels = qat.prepare(Model()), data(8, 4), torch.randn(8, 4)
    y, loss = model(x, labels)
    assert loss == (y * labels).erf().sum() + model.a.weight.erf().sum()
    assert model.penalty == y.std() + F.cosine_similarity(y, y.flip(0)).sum()
    assert set(ranges(model)) == {"input x", "a after x", "erf after a"}


def test_a_checkpointed_region_is_decomposed_alike_when_it_runs_again():
    def gradient(run):
        torch.manual_seed(0)
        model = Net(lambda m, x: run(lambda x: F.glu(m.a(x.erf())).std(1), x), a=nn.Linear(4, 8))
        return trained(qat.prepare(model), data(8, 4)).a.weight.grad

    again = gradient(lambda function, x: checkpoint(function, x, use_reentrant=False))
    assert again.equal(gradient(lambda function, x: function(x)))


IN_FLOAT = {
    "cumprod": lambda x: x.cumprod(1),
    "prod": lambda x: x[..., :5].prod(-1),
    "logcumsumexp": lambda x: x.logcumsumexp(2),
    "atan2": lambda x: torch.atan2(x, x.mT),
    "pow": lambda x: (x.abs() + 0.1) ** x.mT.tanh(),
    "grid_sample": lambda x: F.grid_sample(x, x[:, :2].movedim(1, 3) / 2, align_corners=False),
}


@pytest.mark.parametrize("name", IN_FLOAT)
def test_what_has_no_integer_form_runs_in_float_if_that_is_allowed(name):
    model, x = of(IN_FLOAT[name]), data()
    with pytest.raises(qat.QatError, match=f"{name} has no integer kernel.*allow_float=True"):
        qat.prepare(model, x)
    expected = model(x)
    calibrated(model, x, config=qat.Config(target="micro", allow_float=True))
    assert snr_db(model(x), expected) > 25
    assert snr_db(litert_outputs(exported(model, x), [x], "micro")[0], model(x)) > 100


@pytest.mark.parametrize("target", ["reference", "micro"])
def test_tables_and_decompositions_run_in_float_under_a_rule(target):
    def everything(m, x):
        rest = [x.tanh().acos(), x.sinh(), (x.abs() + 0.1).log10(), x.expm1(), m.norm(x)]
        results = [function(x) for function in (*ELEMENTWISE.values(), *DECOMPOSED.values())]
        return torch.cat([y.flatten() for y in (*results, *rest, x.std(1))])

    model, x = nn.Sequential(Net(everything, norm=nn.GroupNorm(2, 4))), torch.randn(2, 4, 3, 3)
    expected = model(x)
    calibrated(model, x, config=qat.Config(target=target, rules=[qat.Rule("0", quantize=False)]))
    (actual,) = litert_outputs(exported(model, x), [x], target)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_a_table_with_no_float_form_says_so():
    model = nn.Sequential(of(torch.lgamma))
    with pytest.raises(qat.QatError, match="lgamma has no float form"):
        qat.prepare(model, data().abs(), qat.Config(rules=[qat.Rule("0", quantize=False)]))


def test_allow_float_needs_no_range_that_it_did_not_need_when_these_had_no_tables():
    def forward(m, x):
        return F.softplus(m.b(F.mish(m.a(x.sin())))).mT.cos()

    model, x = Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4)), data(8, 4)
    calibrated(model, x, config=qat.Config(allow_float=True))
    assert set(ranges(model)) == {
        "sin after input_0",
        "a after input_0",
        "mish after a",
        "b after a",
    }
    assert op_counts_but_reshapes(exported(model, x))["GATHER"] == 1  # the mish
