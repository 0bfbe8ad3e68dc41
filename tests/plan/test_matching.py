import pytest
import torch
from torch import nn

import qat
from tests.helpers import Net, assert_exact, exported, ranges, trained


def two_layers(function):
    torch.manual_seed(1)
    return qat.prepare(Net(function, a=nn.Linear(6, 6), b=nn.Linear(6, 6)))


def plain(m, x):
    return m.b(m.a(x).relu())


def auxiliary_first(m, x):
    if m.training:
        m.extra = m.b(100 * x)
    return plain(m, x)


def auxiliary_last(m, x):
    y = plain(m, x)
    if m.training:
        m.extra = plain(m, 100 * x.flip(0))
    return y


@pytest.mark.parametrize("function", [auxiliary_first, auxiliary_last])
def test_a_training_only_use_of_a_module_is_float_and_touches_no_range(function):
    x = torch.randn(64, 6)
    model, twin = two_layers(function), two_layers(plain)
    for _ in range(2):
        assert model(x).equal(twin(x))
        assert len(model.extra.unique()) > 256
    assert exported(model) == exported(twin)


def test_noise_on_the_way_to_a_layer_leaves_it_quantized():
    def noisy(m, x):
        return plain(m, x + torch.randn_like(x) if m.training else x)

    model, x = two_layers(noisy), torch.randn(64, 6)
    assert len(model(x).unique()) <= 256
    assert_exact(model, x)


def test_a_block_that_training_sometimes_skips():
    def skipping(m, x):
        return m.b(x if m.training and m.skip else x + m.a(x))

    model, x = two_layers(skipping), torch.randn(64, 6)
    for model.skip in True, False, True:
        assert len(model(x).unique()) <= 256
    assert ranges(model)["a after input_0"][2] == 1
    assert_exact(model, x)


def test_an_ambiguous_match_is_an_error():
    def two_views(m, x):
        return m.a(x.flip(0)) + m.a(x.roll(1)) if m.training else m.a(x)

    with pytest.raises(qat.QatError, match="cannot tell which call of linear in module 'a'"):
        two_layers(two_views)(torch.randn(4, 6))


def test_a_module_called_twice_has_two_ranges_and_one_set_of_weights():
    model = Net(lambda m, x: m.a(50 * m.a(x)), a=nn.Linear(64, 64))
    x = torch.randn(8, 64)
    qat.prepare(model)(x)
    small, large = sorted(row[1] for name, row in ranges(model).items() if name.startswith("a "))
    assert large > 10 * small
    assert len(assert_exact(model, x)) < 2 * 64 * 64 + 2000


def test_a_loop_has_the_same_ranges_at_any_length():
    def loop(m, x):
        for _ in range(m.turns):
            x = m.a(x).tanh()
        return x

    model, x = two_layers(loop), torch.randn(8, 6)
    model.turns = 3
    names = set(ranges(trained(model, x)))
    model.turns = 7
    assert_exact(model, x)
    assert set(ranges(model)) == names
