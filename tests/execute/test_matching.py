import pytest
import torch
from torch import nn

import qat
from tests.helpers import (
    Net,
    assert_exact,
    assert_within,
    calibrated,
    exported,
    output_scales,
    ranges,
    trained,
)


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
    assert ranges(model)["a after input_0"][2] == 2  # the first is from evaluation mode
    assert_exact(model, x)


@pytest.mark.parametrize("skipped", [(0,), (1,), (2,), (0, 1), (0, 2), (0, 1, 2)])
def test_layers_that_a_loop_drops_in_training(skipped):
    def dropping(m, x):
        for index, block in enumerate(m.blocks):
            x = x if m.training and index in m.skipped else x + block(x)
        return x

    model = Net(dropping, blocks=nn.ModuleList(nn.Linear(6, 6) for _ in range(3)))
    x = torch.randn(64, 6)
    qat.prepare(model)
    for model.skipped in skipped, (), skipped:
        assert len(model(x).unique()) <= 256
    counts = [int(row[2]) for name, row in ranges(model).items() if name.startswith("add")]
    assert counts == [2 if index in skipped else 3 for index in range(3)]


def test_training_follows_an_attribute_that_changes_the_path():
    model = two_layers(
        lambda m, x: m.a(x).relu() if m.stage == 0 else m.a(x) if m.stage == 1 else m.b(m.a(x))
    )
    x = torch.randn(64, 6)
    for model.stage in 0, 1, 2, 0, 1:
        model.train()(x)
        y = model(x)
        assert len(y.unique()) <= 256
        assert (y.min() < 0) == (model.stage > 0)
        assert_within(2, model.eval()(x), y, output_scales(model, x))


def test_a_clamp_that_only_eval_applies_is_reported():
    model = two_layers(lambda m, x: m.a(x) if m.training else m.a(x).clamp(0, 1))
    with pytest.warns(qat.QatWarning, match="skips a clamp that eval\\(\\) fuses into a"):
        model(torch.randn(4, 6))


def test_turns_of_a_loop_with_other_settings_have_their_own_ranges():
    model, x = two_layers(lambda m, x: [m.a(x * k) for k in (1.0, 100.0)]), torch.randn(64, 6)
    assert len(model(x)[0].unique()) > 100


def test_a_loop_over_time_after_ops_that_only_eval_runs():
    def over_time(m, x):
        h = 0
        for frame in (m.a(x) if m.training else m.a(x) * 2 + 0.5).unbind(1):
            h = (m.b(frame) + h).tanh()
        return h

    model, x = Net(over_time, a=nn.Linear(6, 6), b=nn.Linear(6, 6)), torch.randn(64, 4, 6)
    expected = model(x), model.eval()(x)
    qat.calibrate(qat.prepare(model), [x])
    for mode, wanted in zip((True, False), expected, strict=True):
        y = model.train(mode)(x)
        assert len(y.unique()) <= 256
        assert (y - wanted).norm() < 0.05 * wanted.norm()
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


def _detect_is_causal_mask(weight):
    """PyTorch has a function of this name, whose answer the library overrules."""
    return bool((weight != 0).any())


def test_a_users_function_is_not_taken_for_one_of_pytorchs_mask_checks():
    def forward(m, x):
        return m.a(x) if _detect_is_causal_mask(m.a.weight) else x

    x = torch.randn(8, 4)
    assert calibrated(Net(forward, a=nn.Linear(4, 2)), x)(x).shape == (8, 2)
