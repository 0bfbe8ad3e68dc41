"""Every variant, form and target against the real runtime, and against the float layer."""

import copy

import pytest
import torch

import qat
from qat.intercept.pytrees import tensors_in
from qat.tflite.reader import parse
from tests.helpers import assert_exact, calibrated, op_counts, trained
from tests.sweeps import targets_take_turns

LSTMS = {
    "plain": {},
    "deep": {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": 0.2},
    "no bias": {"bias": False},
    "cell clip": {"cell_clip": 0.3},
    "projection": {"proj_size": 5, "num_layers": 2},
    "projection clip": {"proj_size": 5, "proj_clip": 0.15},
    "peepholes": {"peepholes": True},
    "cifg": {"cifg": True},
    "cifg peepholes": {"cifg": True, "peepholes": True},
    "peepholes projection": {"peepholes": True, "proj_size": 5},
    "norm": {"layer_norm": True},
    "everything": {
        "layer_norm": True,
        "cifg": True,
        "peepholes": True,
        "proj_size": 5,
        "cell_clip": 2,
    },
}
GRUS = {
    "plain": {},
    "deep": LSTMS["deep"],
    "no bias": {"bias": False},
    "reset before": {"reset_after": False},
    "hard": {"recurrent_activation": "hard_sigmoid"},
}
CASES = [
    *(("LSTM", name, form) for name in LSTMS for form in ("fused", "unrolled", "loop")),
    *(("GRU", name, form) for name in GRUS for form in ("unrolled", "loop")),
]


def make(kind, name):
    layer = getattr(qat.nn, kind)(6, 12, **(LSTMS if kind == "LSTM" else GRUS)[name])
    for key, parameter in layer.named_parameters():
        if key.startswith(("weight_ch", "weight_ln")):
            parameter.data.uniform_(-1, 1)
    return layer


def in_float(layer, *inputs):
    """A drop-in quantizes itself. With nothing to intercept its ops, it does not."""
    return type(layer).forward(layer.eval(), *inputs)


def sequence(layer, steps, batch, device="cpu"):
    return torch.randn(*(steps, batch)[:: -1 if layer.batch_first else 1], 6, device=device)


def is_refused(name, form, target):
    options = LSTMS[name].keys()
    if "layer_norm" in options and form != "fused":
        return True
    extras = options & {"layer_norm", "proj_size", "peepholes", "cifg"}
    return target == "micro" and form == "fused" and bool(extras)


@targets_take_turns(name="plain")
@pytest.mark.parametrize(("kind", "name", "form"), CASES)
def test_variant(kind, name, form, target, device):
    layer = make(kind, name).to(device)
    x, config = sequence(layer, 20, 16, device), qat.Config(target=target, recurrent_lowering=form)
    if kind == "LSTM" and is_refused(name, form, target):
        with pytest.raises(qat.QatError, match=r"layer_norm exists only|cannot have"):
            qat.prepare(layer, x, config)
        return

    expected = tensors_in(in_float(layer, x))
    qat.freeze(calibrated(layer, x, config=config))
    exact = tensors_in(layer(x))
    layer.dropout = 0
    for real, integer, simulated in zip(expected, exact, tensors_in(layer.train()(x)), strict=True):
        assert (integer - real).norm() < 0.04 * real.norm()
        assert (simulated - integer).norm() < 0.015 * real.norm()

    qat.freeze(layer, ranges=False)
    trained(layer, 8 * x)
    longest = 12 if form == "unrolled" else 49  # more than one CONCATENATION takes
    for steps, batch, loudness in (1, 1, 1), (longest, 3, 8), (5, 2, 1000):
        content = assert_exact(layer, loudness * sequence(layer, steps, batch, device))
    assert ("WHILE" in op_counts(content)) == (form == "loop")
    assert ("UNIDIRECTIONAL_SEQUENCE_LSTM" in op_counts(content)) == (form == "fused")
    for part in parse(content).subgraphs:
        assert not [t for t in part.tensors if t.dtype.startswith("float")]


@targets_take_turns(name="plain")
@pytest.mark.parametrize(
    ("kind", "name"), [*(("LSTM", name) for name in LSTMS), *(("GRU", name) for name in GRUS)]
)
def test_a_thousand_steps_with_saturated_gates_and_cell(kind, name, target):
    if target == "micro" and "layer_norm" in LSTMS.get(name, {}):
        return pytest.skip("refused, as test_variant shows")
    layer = make(kind, name)
    for parameter in layer.parameters():
        parameter.data *= 6
    calibrated(layer, 5 * sequence(layer, 30, 4), config=qat.Config(target=target))
    x = 5 * sequence(layer, 1000, 1)
    x.view(1000, 6)[300:700] = 20  # a constant input lets the cell run to its limit
    assert_exact(layer, x)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_weights_and_inputs_too_large_for_one_multiplier(kind, target):
    layer, x = kind(3, 4), 1e4 * torch.randn(5, 2, 3)
    layer.weight_ih_l0.data[0] *= 1e4
    layer.weight_hh_l0.data[1] *= 1e7
    for form, inputs in ("unrolled", x), ("auto", 1e7 * x):
        config = qat.Config(target=target, recurrent_lowering=form)
        assert_exact(calibrated(copy.deepcopy(layer), inputs, config=config), inputs)
