import pytest
import torch
from torch import nn

import qat
from qat.numerics.scales import QuantParams
from qat.ops.tables import tabulate
from qat.targets import TARGETS
from qat.tflite.builder import Builder
from qat.tflite.executor import execute
from tests.helpers import Net, check_model, snr_db

# The function, the greatest input and result, and the most entries that its tables may have.
STEEP = {
    "sqrt": (torch.sqrt, 9, 3, 2000),
    "log": (torch.log, 100, 14, 2000),
    "reciprocal": (torch.reciprocal, 8, 50, 8000),
    "exp": (torch.exp, 12, 20, 2000),
    "logit": (lambda x: torch.logit(x.clamp(0, 1)), 1.1, 9, 4000),
    "sign": (torch.sign, 1, 1, 8),
    "constant": (torch.ones_like, 1, 2, 1),
}


@pytest.mark.parametrize("name", STEEP)
def test_every_int16_input_is_within_two_steps(name):
    function, reach, height, most_entries = STEEP[name]
    source, result = (QuantParams((end / 32767,), bits=16) for end in (reach, height))
    builder, every = Builder(TARGETS["reference"]), torch.arange(-32768, 32768).short()
    x = builder.input("x", every.shape, source)
    builder.graph.outputs["y"] = tabulate(builder, x, result, function)
    expected = (function(every.double() * source.scale) / result.scale).clamp(-32768, 32767)
    error = execute(builder.graph, [every])[0] - expected
    assert error[~expected.isnan()].abs().max() < 2
    tables = [node.inputs[0] for node in builder.graph.nodes if node.operator.code == "GATHER"]
    assert max(table.size for table in tables) <= most_entries


def test_int16_functions_on_inputs_that_need_no_rounding():
    def forward(m, x):
        positive = x[:, :, 4:]
        return m.gentle(x), m.steep(x), positive.sqrt(), positive.log(), positive.rsqrt(), x.exp()

    model = Net(forward, gentle=nn.PReLU(2, -0.5), steep=nn.PReLU(1, 1.5))
    levels = torch.tensor([-32767, -900, -1, 0, 1, 2, 3, 40, 700, 9000, 32767])
    check_model(
        model, levels.expand(1, 2, -1) / 8192, config=qat.Config("int16", target="portable")
    )


@pytest.mark.parametrize("function", [torch.log10, torch.log1p, lambda x: x**0.3])
def test_a_function_with_a_pole_is_right_at_the_first_training_step(function):
    x = torch.rand(4, 16) + 0.5
    assert snr_db(qat.prepare(Net(lambda m, x: function(x))).train()(x), function(x)) > 30
