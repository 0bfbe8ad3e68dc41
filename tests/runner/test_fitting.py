import copy

import pytest
import torch
from torch import nn

import qat
from qat.runner.fitting import Trainer
from qat.runner.recipe import QatPhase, Recipe
from qat.runner.tasks import TASKS, make_loaders
from tests.helpers import ranges


def trainer(x, labels):
    items = list(zip(x, labels, strict=True))
    loaders = make_loaders({"train": items, "test": items}, Recipe(batch_size=len(x)))
    return Trainer(TASKS["classification"], loaders)


def test_delayed_epochs_only_observe_and_frozen_ones_only_round():
    model, x, seen = qat.prepare(nn.Linear(4, 8)), torch.randn(200, 4), []
    model.register_forward_hook(lambda m, _, y: seen.append((len(y.unique()), ranges(m))))
    phase = QatPhase(epochs=4, delay_epochs=2, freeze_epochs=1)
    trainer(x, torch.randint(8, (200,))).fit(model, phase)
    assert [levels > 256 for levels, _ in seen] == [True, True, False, False]
    assert [rows["input input"][2] for _, rows in seen] == [1, 2, 3, 3]


@pytest.mark.parametrize(("share", "agreement"), [(0, 0), (1, 1)])
def test_distillation_follows_the_teacher_and_not_the_labels(share, agreement):
    teacher, x = nn.Linear(4, 2), torch.randn(200, 4)
    taught, before = teacher(x).argmax(1), copy.deepcopy(teacher.state_dict())
    model = qat.prepare(nn.Linear(4, 2))
    trainer(x, 1 - taught).fit(model, QatPhase(60, 0.2, distillation=share), teacher)
    assert (model.eval()(x).argmax(1) == taught).float().mean() == pytest.approx(agreement, abs=0.1)
    torch.testing.assert_close(teacher.state_dict(), before, rtol=0, atol=0)
