import pytest
import torch

from qat.tflite.executor import trace
from qat.tflite.reader import read
from qat.tflite.runtime import Runtime


@pytest.mark.parametrize(
    "name", ["kws_ref_model", "pretrainedResnet_quant", "ad01_int8", "micro_speech_quantized"]
)
def test_reproduces_every_tensor_of_a_converter_written_model(name, real_data, device):
    stored = read(real_data(f"tflite/{name}.tflite"))
    graph, runtime = stored.graph(), Runtime(stored.content, keep_all=True)
    (source,) = graph.inputs.values()
    for spread in range(2, 128, 5):
        x = (
            (torch.randn(source.shape) * spread + source.q.zero_point)
            .clamp(-128, 127)
            .to(torch.int8)
        )
        runtime([x])
        expected = runtime.tensors()
        for tensor, value in trace(graph, [x.to(device)]).items():
            assert value.cpu().equal(expected[tensor.name]), tensor.name
