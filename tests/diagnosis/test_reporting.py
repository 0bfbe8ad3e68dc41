import copy
import json
from html.parser import HTMLParser

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import qat
from qat.diagnosis.history import read_history
from tests.helpers import Net, calibrated, exported, images, small_cnn, trained


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def test_tensorboard_reads_what_log_wrote(tmp_path):
    model, x = calibrated(small_cnn(), images()), 2 * images()
    with SummaryWriter(tmp_path) as writer:
        for step in 3, 7:
            qat.log(model, writer, step, x)
    events, first = EventAccumulator(str(tmp_path)).Reload(), qat.summary(model, [x]).layers[0]
    for quantity in "low", "high", "clipped", "levels", "snr_db":
        expected = [(step, pytest.approx(getattr(first, quantity))) for step in (3, 7)]
        assert [(e.step, e.value) for e in events.Scalars(f"qat_{quantity}/input")] == expected
        assert read_history(tmp_path)["input"][quantity] == expected
    assert events.Histograms("qat_values/input")[0].histogram_value.num == x.numel()
    assert events.Images("qat_range/input")


def test_logging_does_not_change_the_training(tmp_path):
    plain, x, files = nn.Sequential(nn.Dropout(), small_cnn()), images(), []
    for logs in False, True:
        torch.manual_seed(1)
        model = qat.prepare(copy.deepcopy(plain))
        with SummaryWriter(tmp_path) as writer:
            for step in range(3):
                trained(model, x, steps=1)
                if logs:
                    qat.log(model, writer, step, (3 * x, torch.zeros(8)))
        assert model.training
        files.append(exported(model))
    assert files[0] == files[1]


def test_the_report_is_one_page_and_names_stay_text(tmp_path):
    name = '<script>alert("x")</script>&amp;'
    model = nn.Sequential()
    model.add_module(name, nn.Linear(4, 3))
    x, path = torch.randn(8, 4), tmp_path / "report.html"
    with SummaryWriter(tmp_path / "logs") as writer:
        qat.log(calibrated(model, x), writer, 0, x)
    qat.report(model, path, [x], logs=tmp_path / "logs", results={name: 0.5})
    page = Page(path.read_text(encoding="utf-8"))
    assert not {"script", "link", "img"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert page.tags.count("svg") == 2 + 2 * 4
    assert name in page.text
    assert "CONV_2D" in page.text


def test_a_summary_as_data_and_in_a_notebook():
    model = Net(lambda m, x: m.rnn(x)[0].sigmoid(), rnn=nn.LSTM(3, 4))
    x = torch.randn(5, 2, 3)
    summary = qat.summary(calibrated(model, x), [x])
    layers = json.loads(json.dumps(summary.to_dict(), allow_nan=False))["layers"]
    assert [layer["name"] for layer in layers] == ["input_0", "rnn.l0", "rnn.l0/cell", "sigmoid"]
    assert layers[-1]["operations"] == 64 * 5 * 4
    assert layers[-1]["levels"] == len(model(x).unique())
    assert Page(summary._repr_html_()).tags.count("tr") == 1 + len(layers) + 1
