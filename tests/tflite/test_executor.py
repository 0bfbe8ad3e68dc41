import pytest
import torch

from qat.targets import TARGETS
from qat.tflite.executor import trace
from qat.tflite.reader import read
from qat.tflite.runtime import open_on


@pytest.mark.parametrize(
    "name",
    [
        *("kws_ref_model", "pretrainedResnet_quant", "ad01_int8", "micro_speech_quantized"),
        *("trained_lstm_int8", "micro_speech_lstm"),
    ],
)
def test_reproduces_every_tensor_of_a_converter_written_model(name, real_data, target, device):
    stored = read(real_data(f"tflite/{name}.tflite"))
    graph = stored.graph(TARGETS[target])
    (source,) = graph.inputs.values()
    for spread in range(2, 128, 5):
        x = (
            (torch.randn(source.shape) * spread + source.q.zero_point)
            .clamp(-128, 127)
            .to(torch.int8)
        )
        runtime = open_on(
            TARGETS[target], stored.content, keep_all=True
        )  # afresh, as LSTMs keep state
        runtime([x])
        expected = runtime.tensors()
        for tensor, value in trace(graph, [x.to(device)]).items():
            assert value.cpu().equal(expected[tensor.name]), tensor.name
