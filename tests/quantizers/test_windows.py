import copy
import pickle

import pytest
import torch
from torch import nn

import qat
from qat.quantizers.observer import Observer
from qat.quantizers.windows import LONGEST_WINDOW
from tests.helpers import ranges


def peaks_after(peaks, calibrated=None):
    """The upper end of a range after each batch."""
    observer, found = Observer(), []
    observer.add(["x"])
    if calibrated is not None:
        observer.load({"x": torch.tensor([-calibrated, calibrated, 1])})
    for peak in peaks:
        observer.update({"x": torch.tensor([[-peak, peak]], dtype=torch.float32)})
        low, high, _ = observer.table[0].tolist()
        assert low == -high
        found.append(high)
    return found


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_small_batches_of_the_calibration_data_clip_none_of_it(activations):
    x = torch.randn(128, 4) * torch.logspace(-2, 0, 128)[:, None]
    model = qat.prepare(nn.Linear(4, 2), x, qat.Config(activations=activations))
    qat.calibrate(model, [x])
    before = ranges(model)["input input"][:2]
    for _ in range(5):
        for rows in torch.randperm(len(x)).split(2):
            model(x[rows])
        assert ranges(model)["input input"][:2].equal(before)


def test_a_range_lies_between_the_extremes_of_the_latest_batches_and_of_a_few_more():
    peaks = (torch.rand(900) + 1).mul(torch.logspace(0, -3, 900)).tolist()
    for count, found in enumerate(peaks_after(peaks), 1):
        assert found >= max(peaks[max(count // 2, count - LONGEST_WINDOW) : count])
        assert found <= 1.25 * max(peaks[max(0, count - 2 * LONGEST_WINDOW - 1) : count])


def test_a_new_range_soon_forgets_its_first_batches():
    assert peaks_after([1e6] + [1] * 15)[-1] == 1
    assert peaks_after([1e-6, 1])[-1] == 1


@pytest.mark.parametrize("calibrated", [None, 1.0])
def test_one_wild_batch_costs_a_bit_for_a_while(calibrated):
    found = peaks_after([1] * 20 + [1e9] + [1] * 2 * LONGEST_WINDOW, calibrated)
    assert (max(found), found[-1]) == (2, 1)


def test_a_range_follows_lasting_growth_even_from_zero():
    assert peaks_after([1000] * 10, calibrated=1.0)[-1] == 1000
    assert peaks_after([1000], calibrated=0.0) == [1000]


def test_a_resumed_run_shrinks_its_ranges_as_the_whole_run_does():
    batches = [torch.randn(2, 4) * 0.8**step for step in range(17)]
    model = qat.prepare(nn.Linear(4, 2), batches[0])
    list(map(model, batches[:11]))
    before, loaded = ranges(model), qat.prepare(nn.Linear(4, 2))
    loaded.load_state_dict(model.state_dict())
    twins = loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for each in model, *twins:
        list(map(each, batches[11:]))
        torch.testing.assert_close(each.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert ranges(model)["input input"][1] < before["input input"][1] / 2


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_training_moves_no_entry_that_an_averaging_loop_pairs(is_calibrated):
    x = torch.randn(8, 4)
    model = qat.prepare(nn.Linear(4, 2), x, qat.Config(range_estimator="learned"))
    if is_calibrated:
        qat.calibrate(model, [x])
    before = list(model.state_dict())
    model(x)
    assert list(model.state_dict())[: None if is_calibrated else len(before)] == before
