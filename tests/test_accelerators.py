"""A model on CUDA or on Apple's MPS gives what it gives on the CPU, and leaves its results there.

`tests/kernels/test_launches.py` runs these on simulated ones.
"""

import contextlib
import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat.intercept.pytrees import tensors_in
from qat.kernels import fast_paths
from tests.helpers import Net, assert_exact, calibrated, exported, randomize_norms, ranges, trained


@pytest.fixture(params=["cuda with Triton", "cuda without Triton", "mps"])
def accelerator(request, monkeypatch):
    kind = request.param.split()[0]
    if "without" in request.param:
        monkeypatch.setattr(fast_paths, "_triton_runs", lambda _: False)
    if simulation := sys.modules.get("tests.simulated_cuda"):
        with simulation.as_mps() if kind == "mps" else contextlib.nullcontext():
            yield torch.device("cuda", 0)
    elif torch.get_device_module(kind).is_available():
        yield torch.device(kind, 0)
    else:
        pytest.skip(f"needs a {kind} device")


def residual_block():
    def forward(m, x):
        return m.head(F.relu(m.norm(m.conv(x)) + x).mean(-1))

    return Net(
        forward, conv=nn.Conv1d(4, 4, 3, padding=1), norm=nn.BatchNorm1d(4), head=nn.Linear(4, 3)
    )


def peephole_lstm():
    layer = qat.nn.LSTM(4, 3, peepholes=True)
    for name, parameter in layer.named_parameters():
        if name.startswith("weight_ch"):
            parameter.data.uniform_(-1, 1)
    return layer


def attention():
    def forward(m, x):
        return m.layer(
            x, src_key_padding_mask=(x[..., 0] > 1) & (torch.arange(4, device=x.device) > 0)
        )

    return Net(forward, layer=nn.TransformerEncoderLayer(4, 2, 8, 0, "gelu", batch_first=True))


def gains_and_functions():
    def forward(m, x):
        y = m.prelu(m.dense(x) * m.gain + 1)
        return torch.cat([F.silu(y), (x.square() + 0.5).sqrt(), F.avg_pool1d(y, 3, 1, 1)], 1)

    return Net(
        forward, dense=nn.Linear(4, 4), gain=nn.Parameter(torch.rand(4) + 0.5), prelu=nn.PReLU()
    )


MODELS = {
    "residual block": (residual_block, {}),
    "unrolled peephole LSTM": (peephole_lstm, {"recurrent_lowering": "unrolled"}),
    "fused LSTM": (lambda: nn.LSTM(4, 3), {"target": "reference"}),
    "GRU": (lambda: nn.GRU(4, 3), {}),
    "attention": (attention, {}),
    "gains and functions": (gains_and_functions, {}),
    "learned int4": (
        residual_block,
        {"weights": "int4", "range_estimator": "learned", "target": "reference"},
    ),
}


@pytest.mark.filterwarnings("ignore:.*stale range")  # after a single step
@pytest.mark.parametrize("name", MODELS)
def test_training_eval_and_export(name, accelerator, tmp_path):
    make, options = MODELS[name]
    model, x = randomize_norms(make()).to(accelerator), torch.randn(3, 4, 4).to(accelerator)
    trained(qat.prepare(model, x, qat.Config(**options)), x, steps=1).eval()
    on_cpu = copy.deepcopy(model).cpu()
    for has_gradients in False, True:
        with torch.set_grad_enabled(has_gradients):
            for actual, expected in zip(
                tensors_in(model(x)), tensors_in(on_cpu(x.cpu())), strict=True
            ):
                assert actual.device == accelerator
                assert actual.cpu().equal(expected)
    report = qat.export(model, tmp_path / "m.tflite", x)
    assert report.mismatches == 0
    assert (tmp_path / "m.tflite").read_bytes() == exported(on_cpu, x.cpu())
    assert qat.verify(model, report.path, [x]).mismatches == 0


@pytest.mark.parametrize("estimator", ["ema", "learned"])
def test_an_average_over_state_dicts(estimator, accelerator):
    model, x = residual_block().to(accelerator), torch.randn(3, 4, 4).to(accelerator)
    average = copy.deepcopy(calibrated(model, x, config=qat.Config(range_estimator=estimator)))
    trained(model, 2 * x, steps=1)
    old, new = copy.deepcopy(average.state_dict()), model.state_dict()
    assert {value.device for value in (*old.values(), *new.values())} == {accelerator}
    for key, value in average.state_dict().items():
        if value.is_floating_point():
            value.mul_(0.5).add_(new[key], alpha=0.5)
    torch.testing.assert_close(average.conv.weight, (old["conv.weight"] + new["conv.weight"]) / 2)
    torch.testing.assert_close(ranges(average), ranges(model))
    assert_exact(average, x)


def test_tuning_a_summary_and_a_streaming_file(accelerator, tmp_path):
    def forward(m, x):
        return m.rnn(m.second(m.first(F.pad(x, (2, 0))).relu()).mT)[0]

    layers = {"first": nn.Conv1d(2, 4, 3), "second": nn.Conv1d(4, 4, 1)}
    model = Net(forward, **layers, rnn=nn.GRU(4, 3, batch_first=True)).to(accelerator)
    x = torch.randn(16, 2, 5).to(accelerator)
    expected = model(x)
    qat.tune(calibrated(model, x), [x])
    assert (model(x) - expected).norm() < 0.03 * expected.norm()
    assert qat.summary(model, [x]).layers[-1].snr_db > 25
    report = qat.export(model, tmp_path / "m.tflite", streaming=True)
    assert qat.verify(model, report.path, [x[:2]]).mismatches == 0
