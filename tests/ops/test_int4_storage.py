import pytest
import torch
from torch import nn

import qat
from qat.targets import TARGETS
from qat.tflite.reader import parse
from tests.helpers import Net, assert_exact, calibrated, exported, op_counts, snr_db


def sequence(kind, *sizes):
    return Net(lambda m, x: m.rnn(x)[0], rnn=kind(*sizes, batch_first=True))


# A layer for a width, the shape of a row of its input, and the settings in which packing needs ops.
# At the larger width, it pays for them.
INT16 = {"activations": "int16", "target": "micro"}
CASES = {
    "unpacked": (lambda n: nn.Linear(n, n), lambda n: (n,), INT16, 3, 64),
    "padded rows": (lambda n: nn.Linear(51, n), lambda n: (3, 51), {"target": "xnnpack"}, 4, 24),
    "raised": (lambda n: nn.Conv2d(8, n, 3), lambda n: (8, 5, 5), {"target": "portable"}, 2, 16),
    "groups": (
        lambda n: nn.Conv2d(32, n, 3, groups=4),
        lambda n: (32, 4, 4),
        {"target": "micro"},
        8,
        96,
    ),
    "phases": (lambda n: nn.ConvTranspose2d(n, 8, 2, 2), lambda n: (n, 3, 3), INT16, 16, 200),
    "GRU": (lambda n: sequence(nn.GRU, 8, n), lambda n: (6, 8), INT16, 8, 32),
    "LSTM": (lambda n: sequence(nn.LSTM, 8, n), lambda n: (6, 8), {"target": "xnnpack"}, 16, 128),
}


def files(make, shape, options):
    """With int8 weights and with int4."""
    x, found = torch.randn(4, *shape), []
    for weights, export in ("int8", exported), ("int4", assert_exact):
        model = calibrated(make(), x, config=qat.Config(weights=weights, **options))
        found.append(export(model, x[:1]))
    return found


def is_packed(content):
    graph = parse(content).graph(TARGETS["reference"])
    return any(tensor.dtype == "int4" for node in graph.walk() for tensor in node.inputs)


@pytest.mark.parametrize("name", CASES)
def test_weights_are_packed_only_where_that_makes_the_file_smaller(name):
    make, shape, options, small, large = CASES[name]
    if options["target"] == "micro":
        pytest.importorskip("tflite_micro", reason="there is no wheel for this platform")
    int8, int4 = files(lambda: make(small), shape(small), options)
    assert len(int4) <= len(int8)
    assert not is_packed(int4)
    int8, int4 = files(lambda: make(large), shape(large), options)
    assert len(int4) < len(int8)
    assert is_packed(int4)


def test_phases_that_are_mostly_zeros_never_pay():
    int8, int4 = files(lambda: nn.ConvTranspose2d(256, 32, 1, 2), (256, 2, 2), {})
    assert len(int4) <= len(int8)


@pytest.mark.parametrize("target", ["reference", "portable"])
def test_weights_that_are_not_packed_keep_the_levels_that_were_trained(target):
    model, x = nn.ConvTranspose1d(32, 2, 4, 2), torch.randn(64, 32, 8)
    expected = model(x)
    qat.freeze(calibrated(model, x, config=qat.Config(weights="int4", target=target)))
    assert not is_packed(assert_exact(model, x))
    assert snr_db(model.eval()(x), model.train()(x)) > snr_db(model(x), expected) + 10


def test_a_checkpoint_of_a_small_stepwise_lstm_loads_into_the_fused_op(tmp_path):
    x, looped = torch.randn(4, 6, 8), qat.Config(weights="int4", recurrent_lowering="loop")
    old = calibrated(sequence(nn.LSTM, 8, 16), x, config=looped)
    new = qat.prepare(sequence(nn.LSTM, 8, 16), config=qat.Config(weights="int4"))
    with pytest.warns(qat.QatWarning, match="recurrent_lowering"):
        new.load_state_dict(old.state_dict())
    assert "UNIDIRECTIONAL_SEQUENCE_LSTM" in op_counts(assert_exact(new, x))
    report = qat.export(new, tmp_path / "m.tflite", x, check=False)
    assert "It has int8 weights" in report.notes[0]
