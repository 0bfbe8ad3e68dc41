"""The plain recurrent layer, which has no gates."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import qat
from tests.helpers import Net, assert_exact, calibrated, op_counts, snr_db, trained

pytestmark = pytest.mark.usefixtures("without_arena")

each_nonlinearity = pytest.mark.parametrize("nonlinearity", ["tanh", "relu"])


@each_nonlinearity
@pytest.mark.parametrize(
    ("activations", "steps", "target"), [("int8", 4, "xnnpack"), ("int16", 33, "micro")]
)
def test_layers_directions_and_states(nonlinearity, activations, steps, target):
    layer = nn.RNN(5, 8, 1 + (steps < 32), nonlinearity, batch_first=True, bidirectional=True)
    inputs = torch.randn(2, steps, 5), 2 * torch.randn(2 * layer.num_layers, 2, 8)
    expected = layer(*inputs)
    calibrated(layer, *inputs, config=qat.Config(activations, target=target))
    assert min(map(snr_db, layer(*inputs), expected)) > 33
    assert op_counts(assert_exact(layer, *inputs))["WHILE"] == 2 * (steps > 32)
    assert_exact(layer, *(4 * x for x in inputs))


def test_a_relu_state_may_grow_large():
    layer, x = nn.RNN(1, 2, nonlinearity="relu", bias=False), 20 * torch.rand(60, 1, 1)
    layer.weight_ih_l0.data.fill_(1)
    layer.weight_hh_l0.data.copy_(torch.eye(2))
    expected = layer(x)[0]
    assert snr_db(calibrated(layer, x)(x)[0], expected) > 50


@each_nonlinearity
def test_packed_sequences_train_as_in_float(nonlinearity):
    def forward(m, x):
        return m.rnn(pack_padded_sequence(x, torch.tensor([6, 4, 1]).clamp(max=len(x))))[1]

    model, x = Net(forward, rnn=nn.RNN(5, 8, 2, nonlinearity)), torch.randn(6, 3, 5)
    plain = copy.deepcopy(model)
    calibrated(model, x, config=qat.Config("int16"))
    assert snr_db(model.train()(x), model.eval()(x)) > 60
    for each in model, plain:
        trained(each, x, steps=1)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert snr_db(ours.grad, theirs.grad) > 25


@each_nonlinearity
def test_a_cell_equals_the_layer_and_both_stream(nonlinearity, tmp_path):
    def looped(m, x):
        h = None
        return torch.stack([h := m.cell(frame, h) for frame in x.unbind()])

    layer, x = nn.RNN(5, 8, 1, nonlinearity), torch.randn(7, 1, 5)
    cell = nn.RNNCell(5, 8, nonlinearity=nonlinearity)
    cell.load_state_dict({key[:-3]: value for key, value in layer.state_dict().items()})
    models = Net(lambda m, x: m.rnn(x)[0], rnn=layer), Net(looped, cell=cell)
    assert snr_db(*(calibrated(model, x)(x) for model in models)) > 70
    for model in models:
        report = qat.export(model, tmp_path / "m.tflite", streaming=True, check=False)
        assert len(report.states) == 1
        assert qat.verify(model, report.path, [x]).mismatches == 0
