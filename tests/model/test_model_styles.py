"""Models as people write them."""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize, prune

import qat
from qat.intercept.pytrees import tensors_in
from tests.helpers import (
    Net,
    assert_exact,
    check_model,
    exported,
    images,
    litert_outputs,
    op_counts,
    op_counts_but_reshapes,
    ranges,
    small_cnn,
    trained,
)


class Flagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(6, 6), nn.Linear(6, 2)

    def forward(self, x, offset=None, *, features=False, activation="relu"):
        x = getattr(torch, activation)(self.a(x if offset is None else x + offset))
        return x if features else self.b(x)


@pytest.mark.parametrize(
    ("options", "ops"),
    [
        ({"offset": None}, {"CONV_2D": 2}),
        ({"offset": torch.ones(8, 6)}, {"CONV_2D": 2, "ADD": 1}),
        ({"features": True}, {"CONV_2D": 1}),
        ({"activation": "tanh"}, {"CONV_2D": 2, "TANH": 1}),
    ],
)
def test_keywords_flags_and_none_choose_the_path(options, ops):
    model, x = qat.prepare(Flagged()), torch.randn(8, 6)
    for _ in range(2):
        model(x).sum().backward()
        model(x=x, **options).sum().backward()
    content = exported(model, {**options, "x": x})
    assert op_counts_but_reshapes(content) == ops
    (expected,) = litert_outputs(content, tensors_in([x, options]))
    assert model.eval()(x, **options).equal(expected)
    assert op_counts_but_reshapes(assert_exact(model, x)) == {"CONV_2D": 2}


@dataclass(frozen=True)
class Output:
    scores: Tensor
    boxes: Tensor
    hidden: Tensor | None = None


class Pair(NamedTuple):
    scores: Tensor
    boxes: Tensor


@pytest.mark.parametrize(
    "pack", [Output, Pair, lambda a, b: (a, [b, None]), lambda a, b: {"scores": a, "boxes": b}]
)
def test_outputs_keep_their_container_and_order(pack):
    model = Net(lambda m, x: pack(m.a(x), m.b(x)), a=nn.Linear(6, 2), b=nn.Linear(6, 4))
    x = torch.randn(8, 6)
    check_model(model, x)
    for mode in True, False:
        result = model.train(mode)(x)
        assert type(result) is type(pack(x, x))
        assert [y.shape[1] for y in tensors_in(result)] == [2, 4]


def test_several_inputs_have_a_range_each():
    layers = {"a": nn.Linear(6, 3), "b": nn.Linear(2, 3)}
    model = Net(lambda m, x, more: m.a(x) + m.b(more["y"]) * more["z"], **layers)
    inputs = torch.randn(8, 6), {"y": 10 * torch.randn(8, 2), "z": torch.rand(8, 3)}
    assert_exact(trained(qat.prepare(model), *inputs, steps=1), *inputs)
    highs = {float(row[1]) for row in ranges(model).values()}
    assert {float(x.max()) for x in tensors_in(inputs)} <= highs


@pytest.mark.parametrize("kind", ["embedding", "transposed"])
def test_tied_weights_stay_tied(kind):
    if kind == "embedding":
        model, x = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 9)), torch.randint(9, (8, 3))
        model[1].weight = model[0].weight
    else:
        model = Net(lambda m, x: F.linear(m.a(x).relu(), m.a.weight.t()), a=nn.Linear(6, 4))
        x = torch.randn(8, 6)
    twin = copy.deepcopy(model)
    check_model(model, x)
    for each in model, twin:
        each.train()(x).square().mean().backward()
    for own, real in zip(model.parameters(), twin.parameters(), strict=True):
        assert (own.grad - real.grad).norm() < 0.05 * real.grad.norm()
    assert_exact(trained(model, x), x)


def drop_rows(m, x):
    y = m.block(x)
    if m.training:
        y = y * y.new_empty(len(y), 1).bernoulli_(0.7).div_(0.7)
    return m.head(x + y)


def drop_block(m, x):
    return m.head(x if m.training and torch.rand(()) < 0.5 else x + m.block(x))


def auxiliary_head(m, x):
    y = x + m.block(x)
    return (m.head(y), m.auxiliary(y)) if m.training else m.head(y)


def augment(m, x):
    if m.training:
        x = (x + 0.1 * torch.randn_like(x)).roll(1, 0) * (torch.rand_like(x) > 0.1)
    return m.head(x + m.block(x))


@pytest.mark.parametrize("function", [drop_rows, drop_block, auxiliary_head, augment])
def test_code_that_only_training_runs_is_not_in_the_file(function):
    block = nn.Sequential(nn.Linear(6, 6), nn.ReLU())
    model = Net(function, block=block, head=nn.Linear(6, 2), auxiliary=nn.Linear(6, 3))
    x, before = torch.randn(256, 6), copy.deepcopy(model)
    trained(qat.prepare(model), x, steps=8)
    assert len(tensors_in(model(x))[0].unique()) <= 256
    assert not model.block[0].weight.equal(before.block[0].weight)
    assert model.auxiliary.weight.equal(before.auxiliary.weight) == (function is not auxiliary_head)
    assert op_counts_but_reshapes(assert_exact(model, x)) == {"CONV_2D": 2, "ADD": 1}


def pruned(module):
    return prune.l1_unstructured(module, "weight", 0.5)


REPARAMETRIZED = {
    "weight norm": (
        parametrizations.weight_norm,
        lambda m: parametrize.remove_parametrizations(m, "weight"),
    ),
    "old weight norm": (nn.utils.weight_norm, nn.utils.remove_weight_norm),
    "pruning": (pruned, lambda m: prune.remove(m, "weight")),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("when", ["before prepare", "in training"])
@pytest.mark.parametrize("kind", REPARAMETRIZED)
def test_computed_weights_export_as_the_plain_ones_would(kind, when):
    (apply, remove), model, x = REPARAMETRIZED[kind], small_cnn(), images()
    if when == "in training":
        trained(qat.prepare(model), x)
    for index in 0, 5:
        apply(model[index])
    if when == "before prepare":
        qat.prepare(model)
    trained(model, x)
    assert all(p.grad.any() for name, p in model.named_parameters() if "weight" in name)
    content = assert_exact(model, x)
    for index in 0, 5:
        remove(model[index])
    assert exported(model, x) == content


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize("kind", REPARAMETRIZED)
def test_computed_weights_on_the_model_itself_are_up_to_date_in_the_file(kind):
    model, x = REPARAMETRIZED[kind][0](nn.Linear(6, 4)), torch.randn(8, 6)
    assert_exact(trained(qat.prepare(model), 5 * x), x)


def test_frozen_parameters_stay_and_are_quantized():
    model, x = small_cnn(), images()
    before = copy.deepcopy(model)
    model[:2].requires_grad_(False)
    trained(qat.prepare(model), x)
    assert model[0].weight.grad is None
    assert model[0].weight.equal(before[0].weight)
    assert not model[5].weight.equal(before[5].weight)
    assert op_counts(assert_exact(model, x))["CONV_2D"] == 2


def test_a_submodule_in_eval_keeps_its_mode_and_statistics():
    model, x = qat.prepare(nn.Sequential(small_cnn(), nn.BatchNorm1d(5))), images()
    model[0].eval()
    model(x).square().sum().backward()
    exported(model)
    assert (model.training, model[0][1].training, model[1].training) == (True, False, True)
    assert (model[0][1].num_batches_tracked, model[1].num_batches_tracked) == (0, 1)
    assert model[0][0].weight.grad.any()
    assert {int(row[2]) for row in ranges(model).values()} == {1}
    assert_exact(model, x)


@pytest.mark.parametrize("kind", ["image", "sequence"])
def test_sizes_that_change_between_batches_share_their_ranges(kind):
    if kind == "image":
        layers = nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        model, shapes = nn.Sequential(*layers), [(4, 3, n, n + 1) for n in (8, 11, 5, 14)]
    else:
        model = Net(lambda m, x: m.a(x)[0].mean(1), a=nn.GRU(3, 4, batch_first=True))
        shapes = [(n, n, 3) for n in (4, 7, 2, 9)]
    qat.prepare(model)
    for shape in shapes[:-1]:
        trained(model, torch.randn(shape), steps=1)
    assert {int(row[2]) for row in ranges(model).values()} == {3}
    for shape in shapes[0], shapes[-1]:
        assert_exact(model, torch.randn(shape))
