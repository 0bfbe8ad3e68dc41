import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from qat.numerics.scales import QuantParams
from qat.targets import TARGETS
from qat.tflite.builder import Builder
from qat.tflite.executor import execute
from qat.tflite.layout import Value, permuted
from tests.helpers import Net, check_model, on_int8_levels, op_counts


@given(st.data())
def test_arrange_equals_reshape_then_permute(data):
    shape = data.draw(st.lists(st.integers(1, 3), min_size=1, max_size=4))
    stored = tuple(data.draw(st.permutations(range(len(shape)))))
    cut = data.draw(st.integers(0, len(shape)))
    new_shape = data.draw(
        st.sampled_from([shape, shape[::-1], [math.prod(shape[:cut]), *shape[cut:]]])
    )
    wanted = tuple(data.draw(st.permutations(range(len(new_shape)))))

    builder = Builder(TARGETS["reference"])
    source = builder.input("x", permuted(shape, stored), QuantParams((1.0,)))
    builder.graph.outputs["y"] = builder.arrange(
        Value.stored(source, stored).reshaped(new_shape), wanted
    )
    x = torch.arange(math.prod(shape), dtype=torch.int8).reshape(shape)
    assert execute(builder.graph, [x.permute(stored)])[0].equal(
        x.reshape(new_shape).permute(wanted)
    )


MODELS = {
    "flatten into dense": lambda m, x: m.fc(m.a(x).flatten(1)),
    "activation after flatten": lambda m, x: m.fc(m.a(x).flatten(1).tanh() * 2),
    "two heads": lambda m, x: (lambda y: m.fc(y) - m.other(y))(m.a(x).flatten(1)),
    "joined after flatten": lambda m, x: m.wide(
        torch.cat([m.a(x).flatten(1), m.b(x).flatten(1)], 1)
    ),
    "dense into convolution": lambda m, x: m.c(m.up(x.flatten(1)).relu().view(-1, 4, 3, 3)).mean(
        (2, 3)
    ),
    "2-D into 1-D": lambda m, x: m.line(m.a(x).flatten(2)).mean(2),
    "softmax over channels": lambda m, x: m.c(m.a(x).softmax(1)).mean((2, 3)),
    "gate": lambda m, x: (lambda y: y * m.gate(y.mean((2, 3))).view(-1, 4, 1, 1))(m.a(x)).mean(
        (2, 3)
    ),
}


def layers():
    return {
        "a": nn.Conv2d(1, 4, 3),
        "b": nn.Conv2d(1, 2, 4),
        "c": nn.Conv2d(4, 3, 2),
        "line": nn.Conv1d(4, 3, 2),
        "gate": nn.Linear(4, 4),
        "fc": nn.Linear(36, 5),
        "other": nn.Linear(36, 5),
        "wide": nn.Linear(44, 5),
        "up": nn.Linear(25, 36),
    }


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", MODELS)
def test_no_transpose_between_layers(name, batch):
    torch.manual_seed(1)
    content = check_model(
        Net(MODELS[name], **layers()), on_int8_levels(torch.randn(batch, 1, 5, 5)), steps=3.5
    )
    assert "TRANSPOSE" not in op_counts(content)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: (lambda y: (m.fc(y), y))(m.a(x).flatten(1)),
        lambda m, x: m.gate(m.a(x).reshape(-1, 9, 4)),
        lambda m, x: (lambda y: (m.c(y.view(-1, 4, 3, 3)), y))(m.up(x.flatten(1))),
        lambda m, x: m.fc(m.a(x).flatten(1) + m.up(x.flatten(1))),
    ],
)
def test_a_transpose_that_is_needed_stays(function):
    assert op_counts(check_model(Net(function, **layers()), torch.randn(2, 1, 5, 5)))["TRANSPOSE"]
