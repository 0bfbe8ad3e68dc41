import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import qat
from qat.intercept.views import ViewWrites
from tests.helpers import Net, assert_exact, calibrated, check_model, op_counts, snr_db, trained


def slices(y):
    early = y[:, 2:5]
    y[:, :3] = y[:, 3:].tanh()
    y[..., 0] += 1
    y[:, 5, 1:3] = 0.5
    return y, early * 2


def chunks_and_permutes(y):
    y.narrow(1, 0, 3).sigmoid_()
    y.permute(2, 0, 1)[1].copy_(y[:, :1, 0])
    y.mT[:, 3].zero_()
    return y.flatten(1), y[:, :2].mT


def after_a_reshape(y):
    boxes = y.view(len(y), 2, 3, 4).permute(0, 1, 3, 2)
    boxes[..., :2].sigmoid_()
    boxes[..., 2] = boxes[..., 2] * 2
    y[:, :2].view(len(y), 8)[:, 3:6] *= -1
    return y, boxes


def filled_in_a_loop(y):
    out = y.new_zeros(len(y), 7, 4)
    for i in range(6):
        out[:, i] = y[:, i] + out[:, i - 1]
    return (out,)


def whole_after_a_view(y):
    first = y[:, 0]
    y.relu_()
    return first + 1, y


WRITES = slices, chunks_and_permutes, after_a_reshape, filled_in_a_loop, whole_after_a_view


def net(*writes):
    return Net(lambda m, x: [z for write in writes for z in write(m.a(x))], a=nn.Conv1d(3, 6, 1))


def functional(write, x):
    with ViewWrites() as views:
        return views.replaced(write(x * 1))


@pytest.mark.parametrize("write", WRITES)
def test_values_and_gradients_are_right(write):
    x = torch.randn(2, 6, 4, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(functional(write, x), write(x * 1))
    assert torch.autograd.gradcheck(lambda x: functional(write, x), x, fast_mode=True)


def test_a_write_that_autograd_does_not_see_leaves_the_gradient():
    def write(y):
        with torch.no_grad():
            y[:2] = 1
        y.detach()[2] *= 2
        return y * 3

    x = torch.randn(4, requires_grad=True)
    functional(write, x).sum().backward()
    assert x.grad.tolist() == [3] * 4


def test_writes_are_exact():
    check_model(net(*WRITES), torch.randn(2, 3, 4), steps=4)


def test_masks_from_comparisons():
    def zeroed(y):
        y[y < 0] = 0
        return (y,)

    def twice(y):
        return y.masked_fill(y < 0, 0), y.masked_fill((y > 0).to(y.device), 0)

    check_model(net(zeroed, twice), torch.randn(2, 3, 4), steps=4)


def test_writes_train_at_any_batch_size():
    model, x = qat.prepare(net(slices, after_a_reshape), torch.randn(1, 3, 4)), torch.randn(5, 3, 4)
    trained(model, x)
    for ours, exact in zip(model.train()(x), model.eval()(x), strict=True):
        assert snr_db(ours, exact) > 25
    assert_exact(model, x)


def test_training_may_write_more_than_evaluation():
    def forward(m, x):
        y = m.a(x)
        y[..., :2] = y[..., :2].sigmoid()
        if m.training:
            y[torch.rand(y.shape[:2]) < 0.5] = m.fill
            y[:, 0] = 0
        y[..., 3] *= 2
        return m.b(y)

    model = Net(forward, a=nn.Linear(3, 4), b=nn.Linear(4, 2), fill=nn.Parameter(torch.zeros(4)))
    x = torch.randn(2, 5, 3)
    assert_exact(trained(qat.prepare(model), x), x)
    assert model.fill.any()


def test_a_part_keeps_its_precision_until_it_is_joined():
    def decode(m, x):
        y = m.a(x).sigmoid()
        y[:, :2] = y[:, :2] * 640
        y[:, 2:4] = (y[:, 2:4] * 2).square() * 100
        return y[:, :4], y[:, 4:]

    model, x = Net(decode, a=nn.Conv1d(3, 6, 1)), torch.randn(2, 3, 4)
    check_model(model, x, steps=3)


def test_a_tensor_that_is_filled_row_by_row_is_one_join():
    def fill(_, x):
        out = torch.empty_like(x)
        for i in range(4):
            out[:, i] = x[:, 3 - i]
        return out

    assert op_counts(check_model(Net(fill), torch.randn(2, 4, 3)))["CONCATENATION"] == 1


def test_a_write_to_an_argument_is_read_back_and_reaches_the_caller():
    def forward(m, x, cache):
        cache[:, :, :-1] = cache[:, :, 1:].clone()
        cache[:, :, -1:] = x
        return m.a(cache), cache

    x, cache = torch.randn(2, 3, 1), torch.randn(2, 3, 4)
    model = calibrated(Net(forward, a=nn.Conv1d(3, 2, 4)), x, cache.clone())
    assert_exact(model, x, cache)
    assert model(x, cache)[1].equal(cache)


@pytest.mark.parametrize("reentrant", [False, True])
def test_writes_inside_a_checkpoint(reentrant):
    def forward(m, x):
        def block(y):
            return slices(m.b(y))[0].tanh()

        return checkpoint(block, m.a(x), use_reentrant=reentrant) if m.saves else block(m.a(x))

    x = torch.randn(2, 3, 4)
    first = calibrated(Net(forward, a=nn.Conv1d(3, 6, 1), b=nn.Conv1d(6, 6, 1), saves=0), x)
    second = copy.deepcopy(first)
    second.saves = 1
    torch.testing.assert_close(*(trained(m, x, steps=1).a.weight.grad for m in (first, second)))
