import io
import pickle

import torch
from torch import nn

import qat
from qat.model import recent
from qat.model.install import prepared_state
from tests.helpers import Net


def kept(model):
    return [call.args[0] for call in prepared_state(model).observed.recent.calls]


def test_the_latest_calibration_calls_are_kept_as_copies():
    model, batches = qat.prepare(nn.Linear(8, 4)), list(torch.randn(6, 2, 8))
    qat.calibrate(model, batches)
    expected = torch.stack(batches[:1:-1])
    batches[-1].zero_()
    model.eval()(torch.randn(2, 8))
    assert torch.stack(kept(model)).equal(expected)


def test_training_keeps_one_call_in_eight_and_no_graph():
    model = qat.prepare(nn.Linear(8, 4))
    for step in range(20):
        model(torch.full((2, 8), float(step), requires_grad=True))
    assert [x[0, 0].item() for x in kept(model)] == [16, 8, 3, 2]
    assert not any(x.requires_grad for x in kept(model))


def test_a_large_batch_is_cut_along_its_batch_axis():
    model = qat.prepare(Net(lambda m, x: m.gru(x)[0], gru=nn.GRU(512, 2)))
    model(torch.randn(16, 128, 512))
    (x,) = kept(model)
    assert x.shape == (16, 32, 512)
    assert x.untyped_storage().nbytes() <= recent.BYTES_PER_CALL


def test_a_subclass_of_tensor_is_kept():
    class Image(torch.Tensor):
        pass

    model = qat.prepare(nn.Linear(8, 4))
    model(torch.randn(2, 8).as_subclass(Image))
    assert [type(x) for x in kept(model)] == [torch.Tensor]


def test_no_checkpoint_or_pickle_holds_the_rows():
    model, x = qat.prepare(nn.Linear(8, 4)), torch.randn(32, 8)
    model(x)
    for stored in model, model.state_dict():
        buffer = io.BytesIO()
        torch.save(stored, buffer)
        assert x[5].numpy().tobytes() not in buffer.getvalue()
    assert kept(pickle.loads(pickle.dumps(model))) == []
