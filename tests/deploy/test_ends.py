"""The types of a file's inputs and outputs, and the choice of outputs."""

import pytest
import torch
from torch import nn

import qat
from tests.helpers import Net, calibrated, interpreter, small_cnn


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


@pytest.mark.parametrize("target", ["reference", "xnnpack", "micro", "portable"])
def test_raw_pixels_go_straight_in_and_uint8_comes_out(target, path):
    pixels = torch.randint(0, 256, (4, 3, 8, 8), dtype=torch.uint8)
    config = qat.Config(target=target, input_ranges={"input": (0, 1)})
    model = calibrated(small_cnn(), pixels / 255, config=config)
    report = qat.export(model, path, pixels / 255, io="uint8", channels_last=True)
    (taken,), (given,) = report.inputs, report.outputs
    assert (taken.dtype, taken.zero_point, given.dtype) == ("uint8", 0, "uint8")
    verified = qat.verify(model, path, [pixels / 255, torch.randn(3, 3, 8, 8)])
    assert report.mismatches == verified.mismatches == 0
    if target == "portable":
        assert [other.mismatches for other in verified.others.values()] == [0, 0, 0]
        runner = interpreter(path.read_bytes()).get_signature_runner()
        y = torch.from_numpy(runner(input=pixels.permute(0, 2, 3, 1).numpy())["output_0"])
        assert ((y.float() - given.zero_point) * given.scale).equal(model(pixels / 255))


def test_a_stream_keeps_its_states_and_int16_is_refused(path):
    model = Net(
        lambda m, x: m.fc(m.rnn(x)[0]), rnn=nn.GRU(4, 4, batch_first=True), fc=nn.Linear(4, 2)
    )
    calibrated(model, x := torch.randn(2, 5, 4))
    report = qat.export(model, path, io="uint8", streaming=True, outputs={"output_0": "scores"})
    assert [t.dtype for t in report.outputs] == ["uint8", "int16"]
    assert qat.verify(model, path, [x]).mismatches == 0
    wide = calibrated(nn.Linear(4, 4), x, config=qat.Config("int16"))
    with pytest.raises(qat.QatError, match="input is int16, which uint8 cannot hold"):
        qat.export(wide, path, io="uint8")


@pytest.fixture(scope="module")
def detector():
    def forward(m, x, y):
        features = m.body(x)
        return m.head(features), {"maps": [features, m.extra(y)], "scores": features.sigmoid()}

    model = Net(forward, body=nn.Linear(4, 4), head=nn.Linear(4, 2), extra=nn.Linear(4, 3))
    return calibrated(model, torch.randn(8, 4), torch.randn(8, 4))


@pytest.mark.parametrize(
    ("outputs", "names", "widths"),
    [
        (0, ["output_0"], [2]),
        (["1.scores", "output_0"], ["output_3", "output_0"], [4, 2]),
        ({"output_2": "extra", 0: "body"}, ["extra", "body"], [3, 2]),
        ({"1.maps": "maps"}, ["maps.0", "maps.1"], [4, 3]),
    ],
)
def test_outputs_are_chosen_ordered_and_named(detector, outputs, names, widths, path):
    report = qat.export(detector, path, outputs=outputs, check=False)
    file = interpreter(path.read_bytes())
    assert [(t.name, t.shape[1]) for t in report.outputs] == list(zip(names, widths, strict=True))
    assert [detail["name"] for detail in file.get_output_details()] == names
    assert sorted(file.get_signature_list()["serving_default"]["outputs"]) == sorted(names)
    assert len(report.inputs) == 1 + (3 in widths)
    assert ("LOGISTIC" in report.ops) == ("output_3" in names)
    verified = qat.verify(detector, path, [(torch.randn(5, 4), torch.randn(5, 4))])
    assert (verified.elements, verified.mismatches) == (5 * sum(widths), 0)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (["output_9"], "matches nothing: unknown output 'output_9'"),
        ([], "must list names or positions"),
        ({0: None}, "must list names or positions"),
        ({0: "a", "1.scores": "a"}, "has 'a' twice"),
        ([0, "output_0"], "has 'output_0' twice"),
        ({0: "input_0"}, "has another 'input_0'"),
    ],
)
def test_a_bad_choice_of_outputs_is_refused(detector, outputs, message, path):
    with pytest.raises(qat.QatError, match=message):
        qat.export(detector, path, outputs=outputs)
    assert not path.exists()
