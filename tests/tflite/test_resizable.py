import pytest
import torch
from torch import nn

import qat
from tests.helpers import Net, calibrated, exported, interpreter, small_cnn


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (small_cnn, (3, 8, 8)),
        (
            lambda: Net(
                lambda m, x: m.a(x)[:, 0], a=nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            ),
            (5, 8),
        ),
    ],
)
def test_litert_resizes_the_batch(make, shape, tmp_path):
    model = calibrated(make(), torch.randn(8, *shape))
    runtime = interpreter(exported(model, io="float", dynamic_batch=True))
    (source,), (result,) = runtime.get_input_details(), runtime.get_output_details()
    assert (source["shape"][0], source["shape_signature"][0], result["shape_signature"][0]) == (
        1,
        -1,
        -1,
    )
    for batch in 1, 5, 2:
        x = torch.randn(batch, *shape)
        runtime.resize_tensor_input(source["index"], x.shape, strict=True)
        runtime.allocate_tensors()
        runtime.set_tensor(source["index"], x.numpy())
        runtime.invoke()
        assert torch.as_tensor(runtime.get_tensor(result["index"])).equal(model(x))
    report = qat.export(model, tmp_path / "m.tflite", dynamic_batch=True)
    assert qat.verify(model, report.path, [x]).mismatches == 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: torch.cat([torch.ones(len(x), 1, 4), x], 1), "CONCATENATION of cat"),
        (lambda m, x: x * len(x), "MUL of mul"),
        (lambda m, x: m.rnn(x)[0], "of rnn.l0"),
    ],
)
def test_the_op_that_prevents_it_is_named(function, message):
    model = Net(function, rnn=nn.LSTM(4, 4, batch_first=True))
    qat.calibrate(qat.prepare(model), [torch.randn(n, 3, 4) for n in (1, 2, 3)])
    with pytest.raises(qat.QatError, match=message):
        exported(model, dynamic_batch=True)
