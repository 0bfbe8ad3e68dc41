import copy
import importlib.util

import pytest
import torch
from torch import nn

import qat
from qat.targets import TARGETS
from qat.tflite import writer
from tests.helpers import Net, calibrated, images, small_cnn, snr_db, trained


@pytest.mark.parametrize("options", [{}, {"io": "float", "channels_last": True}])
def test_the_report_has_the_mismatches_and_the_distance_to_float(target, options, tmp_path):
    model, x = small_cnn().eval(), images()
    expected = model(x)
    calibrated(model, x, config=qat.Config(target=target))
    report = qat.export(model, tmp_path / "m.tflite", **options)
    verified = qat.verify(model, report.path, [x])
    assert (report.mismatches, verified.mismatches, report.notes) == (0, 0, ())
    assert report.snr_db == pytest.approx(snr_db(model(x), expected), abs=0.01)
    assert verified.snr_db == pytest.approx(report.snr_db, abs=0.01)
    assert f"0 mismatches with eval(), {report.snr_db:.1f} dB from float" in str(report)
    assert f"{report.snr_db:.1f} dB from float" in str(verified)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_file_that_differs_is_refused_and_the_earlier_one_stays(streaming, tmp_path, monkeypatch):
    layers = {"gru": nn.GRU(4, 8, batch_first=True), "head": nn.Linear(8, 3)}
    model = calibrated(Net(lambda m, x: m.head(m.gru(x)[0]), **layers), torch.randn(4, 5, 4))
    path = tmp_path / "m.tflite"
    path.write_bytes(b"earlier")
    honest = writer.serialize

    def with_a_wrong_bias(graph, *options):
        graph = copy.deepcopy(graph)
        [n for n in graph.nodes if len(n.inputs) == 3][-1].inputs[2].data += 1000
        return honest(graph, *options)

    monkeypatch.setattr(writer, "serialize", with_a_wrong_bias)
    with pytest.raises(qat.QatError, match=r"nothing was written.* differs .* first at head"):
        qat.export(model, path, streaming=streaming)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"earlier"]
    report = qat.export(model, path, streaming=streaming, check=False)
    assert (report.mismatches, report.snr_db) == (None, None)
    assert report.notes[-1] == "the file is unchecked, as check=False asks"


def test_a_model_from_a_checkpoint_is_reported_as_unchecked(tmp_path):
    model = qat.prepare(small_cnn())
    model.load_state_dict(calibrated(small_cnn(), images()).state_dict())
    report = qat.export(model, tmp_path / "m.tflite", images(1))
    assert (report.mismatches, report.snr_db) == (None, None)
    assert "the file is unchecked: no rows" in str(report)


def test_a_runtime_that_is_not_installed_is_named(tmp_path, monkeypatch):
    model = calibrated(small_cnn(), images(), config=qat.Config(target="micro"))
    find, package = importlib.util.find_spec, TARGETS["micro"].interpreter.package
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == package else find(n))
    report = qat.export(model, tmp_path / "m.tflite")
    assert report.mismatches is None
    assert report.snr_db > 25
    assert "unchecked against eval(): that needs" in report.notes[-1]
    assert "tflite-micro" in report.notes[-1]


def test_the_check_leaves_training_as_it_would_be(tmp_path):
    model, x = qat.prepare(nn.Sequential(small_cnn(), nn.Dropout(), nn.Linear(5, 2))), images()
    twin = copy.deepcopy(trained(model, x))
    for each in model, twin:
        torch.manual_seed(1)
        qat.export(each, tmp_path / "m.tflite", check=each is model)
        assert each.training
        trained(each, x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
