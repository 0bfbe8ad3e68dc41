import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from tests.helpers import (
    Net,
    assert_exact,
    calibrated,
    check_model,
    exported,
    litert_outputs,
    trained,
)
from tests.ops.test_block_scaling import on_int16_levels

WINDOW = torch.hann_window(16)
BANDS = torch.linspace(0, 1, 9)[:, None].sub(torch.linspace(0, 1, 4)).abs().mul(-3).add(1).relu()


def stft(x, hop=4, **options):
    return torch.stft(x, 16, hop, **{"window": WINDOW, "return_complex": True, **options})


def spellings(x):
    z, scaled = stft(x, center=False), stft(x, win_length=11, window=WINDOW[3:14], normalized=True)
    scaled /= WINDOW.sum()
    return (
        z.abs(),
        z.real - z.transpose(1, 2).imag.mT,
        abs(scaled[..., :-1].unsqueeze(0)),
        stft(x[0], return_complex=False, onesided=False, pad_mode="constant"),
        torch.view_as_real((z * z.conj() + z * 2)[:, 1:]),
        torch.fft.rfft(x.view(2, 4, 10), 12, norm="ortho").abs(),
        torch.fft.fft(x.view(2, 4, 10), dim=1).real,
    )


@pytest.mark.filterwarnings("ignore:stft with return_complex=False")
def test_spellings():
    model, x = Net(lambda m, x: spellings(x)), on_int16_levels(torch.randn(2, 40))
    # With no headroom, the greatest sum of the weights' high bytes may saturate.
    config = qat.Config("int16", target="portable", rules=[qat.Rule("*", headroom=1.01)])
    check_model(model, x, config=config, steps=6)


@pytest.mark.parametrize("quantize", [True, False])
@pytest.mark.filterwarnings("ignore:(A window was not|The length of signal)")
def test_the_inverse(quantize):
    def forward(m, x):
        z, window = torch.complex(x[0], x[1]), torch.hamming_window(13)
        return (
            torch.istft(z, 16, 8, window=WINDOW.sqrt()),
            torch.istft(z[0], 16, 3, 13, window, normalized=True, length=17),
            torch.istft(z, 16, 5, center=False, length=50),
        )

    model, x = Net(forward), on_int16_levels(torch.randn(2, 2, 9, 6))
    rules = [qat.Rule("*", headroom=1.01) if quantize else qat.Rule("*", quantize=False)]
    if quantize:
        check_model(model, x, config=qat.Config(target="portable", rules=rules), steps=16)
    else:
        content = exported(calibrated(model, x, config=qat.Config(rules=rules)), x)
        torch.testing.assert_close(litert_outputs(content, [x]), forward(None, x))


@pytest.mark.parametrize("hop", [8, 4, 5])
def test_samples_to_samples_stream(hop, tmp_path):
    def forward(m, x):
        z = stft(F.pad(x, (8, 0)), hop, center=False)
        return torch.istft(z * m.gate(z.abs().mT).sigmoid().mT, 16, hop, window=WINDOW)

    model, x = Net(forward, gate=nn.Linear(9, 9)), torch.randn(1, 80)
    calibrated(model, x, config=qat.Config("int16", target="micro"))
    report = qat.export(model, tmp_path / "model.tflite", x, streaming=True, check=False)
    found = qat.verify(model, report.path, [x])
    assert (report.frames_per_call, found.mismatches) == (hop, 0)
    assert found.elements >= 48


def test_the_inverse_of_frames():
    def forward(m, x):
        z = torch.complex(x[0], x[1])
        return (
            torch.fft.irfft(z),
            torch.fft.irfft(z, 9, 0, "ortho"),
            torch.fft.irfft(z, 4, -1, "forward"),
        )

    config = qat.Config("int16", rules=[qat.Rule("*", headroom=1.01)])
    check_model(Net(forward), on_int16_levels(torch.randn(2, 3, 5)), config=config, steps=6)


def test_complex_values_from_real_ones():
    def forward(m, x):
        z, turned = x[0] + 1j * x[1], x[0] * torch.exp(1j * x[1])
        joined = torch.stack([torch.cat([z * (1 - 2j), turned], -1), F.pad(x[1] - z, (3, 2))], 1)
        return torch.view_as_real(joined)

    x = on_int16_levels(torch.randn(2, 3, 5))
    check_model(Net(forward), x, config=qat.Config("int16"), steps=8)


def test_magnitude_and_phase():
    def forward(m, x):
        z = torch.complex(x[0], x[1])
        return torch.view_as_real(torch.polar(z.abs().sqrt(), z.angle()))

    model, x = Net(forward), torch.randn(2, 3, 5)
    calibrated(model, x, config=qat.Config("int16", allow_float=True))
    assert_near = functools.partial(torch.testing.assert_close, atol=2e-3, rtol=0)
    assert_near(model(x), forward(None, x))
    assert_near(litert_outputs(exported(model, x), [x]), [model(x)])


def test_a_spectrum_in_float():
    model, x = Net(lambda m, x: stft(x).abs()), torch.randn(2, 40)
    calibrated(model, x, config=qat.Config(rules=[qat.Rule("*", quantize=False)]))
    torch.testing.assert_close(litert_outputs(exported(model, x), [x]), [stft(x).abs()])


@pytest.mark.parametrize("target", ["micro", "portable"])
def test_log_mel_from_raw_samples_keeps_a_faint_band_beside_a_loud_tone(target):
    def forward(m, x):
        power = stft(x.float() / 32768, center=False).abs() ** 2
        return (power.mT @ BANDS + 1e-7).log()

    tone = 30000 * (torch.arange(64) * torch.pi / 4).sin()
    x = (tone * torch.tensor([[1], [0.1]]) + 100 * torch.randn(2, 64)).round().short()
    check_model(Net(forward), x, config=qat.Config(target=target), steps=2)


def test_a_layer_before_a_spectrum_trains_on_silence():
    model = Net(lambda m, x: stft(m.first(x)).abs(), first=nn.Linear(20, 20, bias=False))
    x = torch.randn(2, 20) * torch.tensor([[0], [1]])
    assert_exact(trained(qat.prepare(model), x), x)
    assert 0 < model.first.weight.grad.abs().sum() < torch.inf


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: torch.istft(stft(x, 8), 16, 8, window=WINDOW, length=23), "would magnify"),
        (stft, "returns a complex tensor"),
        (lambda x: stft(x).sum(1).abs(), "sum of complex values is not covered"),
    ],
)
def test_refusals(function, cause):
    with pytest.raises(qat.QatError, match=cause):
        qat.prepare(Net(lambda m, x: function(x)), torch.randn(1, 20))
