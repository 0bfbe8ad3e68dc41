import pytest
import torch
from torch import nn

import qat
from tests.helpers import (
    Net,
    assert_exact,
    assert_within,
    check_model,
    op_counts,
    trained,
)

MOVES = [
    lambda x: x[:, -1],
    lambda x: x[..., 1:4, ::2],
    lambda x: x[None, :, 2, None, -3:],
    lambda x: x[1, 2, 3, 4],
    lambda x: x.select(3, -2).narrow(1, -2, 2),
    lambda x: x.transpose(1, 3),
    lambda x: x.permute(3, 0, 2, 1)[1:].sigmoid(),
    lambda x: x.movedim((1, 0), (-1, 2)).mT,
    lambda x: x.flatten(1).T,
    lambda x: x.reshape(2, 5, 24).transpose(1, 2).reshape(2, -1)[:, 7:50],
    lambda x: x.flip(1, -1),
    lambda x: x.split([1, 3], dim=1),
    lambda x: torch.split(x, 2, 2),
    lambda x: x.chunk(4, -1)[2] * 2,
    lambda x: torch.stack(x.unbind(2)[::-1], axis=1),
    lambda x: torch.stack([row + 1 for row in x]),
    lambda x: torch.cat([x, x.relu()], 1)[:, 5:7],
    lambda x: x.transpose(2, 3) + x.transpose(2, 3).flip(2),
]


@pytest.mark.parametrize("after_convolution", [False, True])
@pytest.mark.parametrize("move", MOVES, ids=range(len(MOVES)))
def test_moves(move, after_convolution, target):
    model = Net(
        lambda m, x: move(m.a(x)), a=nn.Conv2d(4, 4, 1) if after_convolution else nn.Identity()
    )
    steps = 2.5 if after_convolution else 1.5
    if move is MOVES[3]:  # a single value, of a few steps
        steps = 0.36 if after_convolution else 0.5
    check_model(model, torch.randn(2, 4, 5, 6), config=qat.Config(target=target), steps=steps)


def test_a_transpose_to_the_stored_order_costs_nothing():
    model = Net(lambda m, x: m.b(m.a(x.mT).mT), a=nn.Conv1d(4, 5, 3), b=nn.Linear(5, 2))
    assert "TRANSPOSE" not in op_counts(check_model(model, torch.randn(2, 9, 4)))


@pytest.mark.parametrize("sparse", [False, True])
def test_embedding(sparse, target):
    table = nn.Embedding(20, 6, padding_idx=0, sparse=sparse)
    model = Net(lambda m, x: m.head(m.table(x.T[1:].long())), table=table, head=nn.Linear(6, 3))
    check_model(model, torch.randint(20, (4, 7)), config=qat.Config(target=target))
    trained(model, torch.randint(2, (4, 7)), steps=30)
    assert not table.weight[0].any()
    rows = table.eval()(torch.arange(20))  # those that training never saw are not clipped
    assert_within(0.51, rows, table.weight, [qat.summary(model).layers[-2].scale])
    assert op_counts(assert_exact(model, torch.randint(20, (2, 5))))["GATHER"] == 1


def test_integers_become_data_where_an_op_needs_that():
    check_model(Net(lambda m, x: (x + 1).float().tanh()), torch.randint(-3, 3, (2, 3)))


def test_other_arithmetic_on_integers_is_refused():
    with pytest.raises(qat.QatError, match="of integers"):
        qat.prepare(Net(lambda m, x: x @ x), torch.ones(2, 2, dtype=torch.int64))


MANY_AXES = {
    "patches": (
        (2, 3, 8, 8),
        lambda x: x.view(2, 3, 2, 4, 2, 4).permute(0, 2, 4, 3, 5, 1).flatten(3),
    ),
    "reversed": ((2, 3, 2, 3, 2, 3, 2), lambda x: x.permute(6, 5, 4, 3, 2, 1, 0)),
    "two blocks": ((2, 3, 2, 3, 2, 3), lambda x: x.permute(3, 4, 5, 0, 1, 2)),
    "steps": ((2, 3, 2, 4, 5), lambda x: x[:, ::2, :, 1:, ::3]),
    "six slices": ((2, 3, 2, 3, 2, 3), lambda x: x[:, 1:, :, :2, :, 1:]),
    "normalize": ((2, 3, 2, 4, 5), nn.functional.normalize),
}


@pytest.mark.parametrize("name", MANY_AXES)
def test_more_axes_than_a_kernel_takes(name, target):
    shape, function = MANY_AXES[name]
    model, steps = Net(lambda _, x: function(x)), 4 if name == "normalize" else 0.51
    check_model(model, torch.randn(shape), config=qat.Config(target=target), steps=steps)


def test_arithmetic_on_six_axes_is_refused_at_prepare():
    with pytest.raises(qat.QatError, match=r"matmul has more than 5 axes.*reshape"):
        qat.prepare(Net(lambda _, x: x @ x), torch.ones([2] * 6))


def test_a_result_may_be_the_constant_part_of_a_join(target):
    model = Net(lambda m, x: (x.relu(), torch.cat([torch.ones(2, 2), x], 1)[:, :2]))
    check_model(model, torch.randn(2, 3), config=qat.Config(target=target))
