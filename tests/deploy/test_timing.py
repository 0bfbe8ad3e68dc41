import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import nn

import qat
from qat.deploy.timing import time_file, time_operators
from qat.tflite.reader import parse
from tests.deploy.test_delegation import looped
from tests.helpers import calibrated, exported, images, small_cnn
from tests.tflite.test_pieces import edited


@pytest.mark.parametrize("rows", [1, 5])
def test_indices_stay_inside_their_table(rows):
    model = nn.Sequential(nn.Embedding(rows, 4), nn.Linear(4, 2))
    content = exported(calibrated(model, torch.randint(rows, (2, 30))))
    timing = time_file(parse(content), seconds=0)
    assert timing.calls == 3
    assert 0 < timing.fastest <= timing.median
    stored = parse(content)
    assert len(time_operators(stored, seconds=0)) == len(stored.subgraphs[0].operators)


def test_a_loop_is_timed_as_one_operator():
    stored = parse(looped())
    codes = [op.code for op in stored.subgraphs[0].operators]
    assert "WHILE" in codes
    assert list(time_operators(stored, seconds=0)) == list(range(len(codes)))


def test_only_the_operators_of_variables_have_no_time():
    model = calibrated(nn.GRU(4, 4, batch_first=True), torch.randn(2, 5, 4))
    stored = parse(exported(model, streaming=True, internal_states=True))
    times, operators = time_operators(stored, seconds=0), stored.subgraphs[0].operators
    assert {op.code for i, op in enumerate(operators) if i not in times} == {
        "CALL_ONCE",
        "VAR_HANDLE",
        "READ_VARIABLE",
        "ASSIGN_VARIABLE",
    }


def test_float16_weights_are_unpacked_with_their_reader():
    def halve(model):
        main = model.subgraphs[0]
        (dense,) = main.operators
        full = main.tensors[dense.inputs[1]]
        stored = model.buffers[full.buffer]
        stored.data = stored.data.view(np.float32).astype(np.float16).view(np.uint8)
        half = schema.TensorT(shape=full.shape, type=schema.TensorType.FLOAT16, buffer=full.buffer)
        full.buffer, code = 0, schema.BuiltinOperator.DEQUANTIZE
        model.operatorCodes.append(schema.OperatorCodeT(code, builtinCode=code, version=3))
        main.operators.insert(0, schema.OperatorT(1, [len(main.tensors)], [dense.inputs[1]]))
        main.tensors.append(half)

    config = qat.Config(rules=[qat.Rule("0", quantize=False)])
    model = calibrated(nn.Sequential(nn.Linear(4, 4)), torch.randn(2, 4), config=config)
    stored = parse(edited(exported(model, io="float"), halve))
    assert [op.code for op in stored.subgraphs[0].operators] == ["DEQUANTIZE", "FULLY_CONNECTED"]
    assert list(time_operators(stored, seconds=0)) == [1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [2**20, 2**20]}, r"too large to run here: .* \[1048576, 1048576\]"),
        ({"shape": [-3]}, "the file is damaged"),
        ({"type": schema.TensorType.STRING}, "no value can be made up for the string input"),
    ],
)
def test_an_input_that_cannot_be_made_is_named(change, message):
    content = exported(calibrated(small_cnn(), images()))
    content = edited(content, lambda model: vars(model.subgraphs[0].tensors[0]).update(change))
    with pytest.raises(qat.QatError, match=message):
        time_file(parse(content))
