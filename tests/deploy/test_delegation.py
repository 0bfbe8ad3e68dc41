import pytest
import torch
from torch import nn

import qat
from qat.deploy.delegation import find_parts
from qat.tflite.reader import parse, read
from tests.helpers import Net, calibrated, exported, images

WEIGHTED = {"CONV_2D", "FULLY_CONNECTED"}


def convolutions():
    return nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(3)))


def xnnpack(*rules, **options):
    return qat.Config(target="xnnpack", rules=rules, **options)


def outline(model):
    return [
        (part.subgraph, part.is_delegated, [op.code for op in part.operators(model)])
        for part in find_parts(model)
    ]


def test_an_int16_layer_splits_the_graph():
    model = calibrated(convolutions(), images(), config=xnnpack(qat.Rule("1", activations="int16")))
    assert outline(parse(exported(model, channels_last=True))) == [
        (0, True, ["CONV_2D"]),
        (0, False, ["QUANTIZE", "CONV_2D", "QUANTIZE"]),
        (0, True, ["CONV_2D"]),
    ]


def test_each_signature_has_its_own_parts():
    model = calibrated(convolutions(), images(), config=xnnpack(qat.Rule("2", activations="int16")))
    found = outline(parse(exported(model, channels_last=True, signatures=["2", "0"])))
    assert [(n, taken) for n, taken, codes in found if "CONV_2D" in codes] == [
        (0, False),
        (1, True),
    ]


def looped():
    def forward(self, x):
        state = x[:, 0]
        for frame in x.unbind(1):
            state = (self.layer(state) + frame).relu()
        return state

    config = xnnpack(recurrent_lowering="loop")
    return exported(
        calibrated(Net(forward, layer=nn.Linear(4, 4)), torch.randn(2, 12, 4), config=config)
    )


def test_a_loops_body_is_delegated_though_the_loop_is_not():
    found = outline(parse(looped()))
    assert [taken for _, taken, codes in found if "WHILE" in codes] == [False]
    assert [taken for n, taken, codes in found if n and WEIGHTED & {*codes}] == [True]


def test_ops_with_no_result_are_in_one_part_each():
    layers = nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(4, 4, 3))
    model = calibrated(layers, torch.randn(2, 4, 12), config=xnnpack())
    stored = parse(exported(model, streaming=True, internal_states=True))
    parts = find_parts(stored)  # with none for the subgraph that runs once
    operators = stored.subgraphs[0].operators
    assert sorted(i for part in parts for i in part.positions) == list(range(len(operators)))
    taken = {op.code: part.is_delegated for part in parts for op in part.operators(stored)}
    assert (taken["CALL_ONCE"], taken["CONV_2D"]) == (False, True)
    assert taken["ASSIGN_VARIABLE"] == taken["READ_VARIABLE"]


@pytest.mark.parametrize(
    ("name", "left"),
    [("ad01_int8", []), ("trained_lstm_int8", [["UNIDIRECTIONAL_SEQUENCE_LSTM"], ["SOFTMAX"]])],
)
def test_other_converters_files(name, left, real_data):
    found = outline(read(real_data(f"tflite/{name}.tflite")))
    assert [codes for _, taken, codes in found if not taken] == left
