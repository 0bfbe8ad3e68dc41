import pytest
import torch

from qat.numerics.scales import QuantParams
from qat.ops.tables import entries_for, tabulate
from qat.targets import TARGETS
from qat.tflite.builder import Builder
from qat.tflite.executor import execute
from qat.tflite.runtime import open_on
from qat.tflite.writer import serialize
from tests.ops.test_tables import STEEP


def results(every, source, lower):
    """For those inputs, by ops that are no table, and the same on the real runtime."""
    builder = Builder(TARGETS["ethos_u"])
    builder.graph.outputs["y"] = lower(builder, builder.input("x", every.shape, source))
    assert "GATHER" not in {node.operator.code for node in builder.graph.nodes}
    (found,) = execute(builder.graph, [every])
    assert open_on(builder.target, serialize(builder.graph))([every])[0].equal(found)
    return found


@pytest.mark.parametrize("name", STEEP)
def test_int16_results_are_within_two_steps(name):
    function, reach, height, _ = STEEP[name]
    source, result = (QuantParams((end / 32767,), bits=16) for end in (reach, height))
    every = torch.cat([torch.arange(-300, 300), torch.arange(-32768, 32768, 15)]).short()
    found = results(every, source, lambda builder, x: tabulate(builder, x, result, function))
    expected = (function(every.double() * source.scale) / result.scale).clamp(-32768, 32767)
    assert (found - expected)[~expected.isnan()].abs().max() < 2


@pytest.mark.parametrize(
    "result", [QuantParams((0.37,), 19), QuantParams((0.37,), bits=16)], ids=["int8", "int16"]
)
def test_int8_inputs_get_the_very_entries(result):
    levels = torch.randint(result.limits[0], result.limits[1] + 1, (256,)).to(result.dtype)
    levels[100:] = levels[100:].sort().values
    every, source = torch.arange(-128, 128).to(torch.int8), QuantParams((0.11,), -31)
    found = results(every, source, lambda builder, x: entries_for(builder, x, levels, result))
    assert found.equal(levels)
