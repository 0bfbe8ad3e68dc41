import copy
import re

import pytest
import torch
from torch import nn

import qat
from qat.graph.naming import part_name
from qat.graph.passes.tuned import WIDE as WIDENED
from qat.model.install import prepared_state
from qat.tflite.isolated import RuntimeFailure
from tests.deploy.test_delegation import convolutions, xnnpack
from tests.diagnosis.test_reporting import Page
from tests.helpers import Net, calibrated, images

pytestmark = pytest.mark.usefixtures("without_arena")
EVERY_OP = ("XNNPACK runs every op",)
WIDE = qat.Rule("1", activations="int16")


@pytest.fixture
def lines(tmp_path):
    def export(model, config, x=None, **options):
        model = calibrated(model, images() if x is None else x, config=config)
        options = {"check": False, "channels_last": True, **options}
        report = qat.export(model, tmp_path / "model.tflite", **options)
        assert all(line in str(report) for line in report.delegation)
        return report.delegation

    return export


def test_a_layer_that_a_rule_makes_int16_is_named_with_its_changes_of_type(lines):
    assert lines(convolutions(), xnnpack(WIDE)) == (
        "XNNPACK runs 2 of 5 ops, in 2 parts, and leaves 3 to LiteRT's own kernels",
        "2 QUANTIZE, 1 CONV_2D in '1': it takes no int16. "
        'Use activations="int8" in the Rule that asks for it',
    )
    assert lines(convolutions(), xnnpack(qat.Rule("1", activations="int8"))) == EVERY_OP


def test_a_stripped_file_has_the_same_lines(lines):
    stripped = lines(convolutions(), xnnpack(WIDE), strip=True)
    assert stripped == lines(convolutions(), xnnpack(WIDE))


def test_like_layers_are_one_line(lines):
    model = nn.Sequential(*convolutions(), *convolutions())
    _, line = lines(model, xnnpack(activations="int16"))
    assert re.match(
        r"\d+ CONV_2D.* in '0', '1', '2' and 3 more layers: it takes no int16. Use", line
    )


def test_int4_weights(lines):
    _, line = lines(convolutions(), qat.Config(rules=[qat.Rule("2", weights="int4")]))
    assert line == "1 CONV_2D in '2': it declines these int4 weights. Use weights=\"int8\""
    assert lines(convolutions(), qat.Config()) == EVERY_OP


def test_what_tune_has_widened(tmp_path):
    def tuned(config):
        model = calibrated(nn.Sequential(nn.Conv2d(3, 3, 1)), x := images(), config=config)
        prepared_state(model).retune({part_name("0 after input", WIDENED): (1.0,)})
        qat.calibrate(model, [x], check=False)
        return qat.export(model, tmp_path / "model.tflite", check=False).delegation

    assert "in '0': it takes no int16, which tune chose" in tuned(xnnpack())[1]
    assert tuned(xnnpack(qat.Rule("0", activations="int8"))) == EVERY_OP


def test_the_other_target_is_advised_only_where_it_helps(lines):
    def products():
        def forward(self, tokens):
            x = self.table(tokens)
            return x @ x.mT @ x

        return Net(forward, table=nn.Embedding(9, 4))

    tokens = torch.randint(9, (2, 6))
    _, advised, other = lines(products(), qat.Config(), tokens)
    assert advised.startswith("2 BATCH_MATMUL in 'matmul': target=\"xnnpack\" writes")
    assert other == "1 GATHER in 'table': it does not take these"
    assert lines(products(), xnnpack(), tokens)[1:] == (other,)


@pytest.mark.parametrize(
    ("layer", "activations"),
    [(nn.LayerNorm(48), "int8"), (nn.Softmax(-1), "int8"), (nn.Linear(48, 48), "int16")],
)
def test_float_tensors_are_advised_where_they_help(lines, layer, activations):
    def advice(allow_float):
        config = qat.Config(activations, target="xnnpack", allow_float=allow_float)
        return " ".join(lines(copy.deepcopy(layer), config, torch.randn(4, 48)))

    assert "allow_float=True" in advice(False)
    assert not re.search("allow_float|SUM|CONV_2D|FULLY_CONNECTED", advice(True))


def test_a_fused_lstm_is_advised_to_loop(lines):
    model = Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(4, 4))
    assert 'recurrent_lowering="loop"' in " ".join(lines(model, xnnpack(), torch.randn(3, 1, 4)))


def test_layers_are_found_in_signatures_and_beside_variables(lines):
    _, line = lines(convolutions(), xnnpack(WIDE), signatures=["0", "1"])
    assert "CONV_2D in '1': it takes no int16. Use" in line
    model = nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 3))
    options = {"streaming": True, "internal_states": True}
    found = lines(model, xnnpack(WIDE), torch.randn(2, 4, 12), **options)
    (line,) = (each for each in found if "CONV_2D" in each)
    assert " in '1': it takes no int16. Use" in line


def test_nothing_is_said_of_a_file_for_microcontrollers(lines, tmp_path):
    assert lines(convolutions(), qat.Config(target="micro", rules=[WIDE])) == ()
    model = calibrated(convolutions(), images(), config=qat.Config(target="portable"))
    assert qat.export(model, tmp_path / "model.cc", check=False).delegation == ()
    assert qat.export(model, tmp_path / "model.tflite", check=False).delegation == EVERY_OP


def test_a_file_is_written_though_the_default_interpreter_fails(lines, monkeypatch, tmp_path):
    def fail(*_):
        raise RuntimeFailure("it ended its process")

    monkeypatch.setattr("qat.deploy.left_ops.find_parts", fail)
    (line,) = lines(convolutions(), qat.Config())
    assert line == "XNNPACK's share of the ops is unknown: it ended its process"
    assert (tmp_path / "model.tflite").exists()


@pytest.mark.parametrize("is_exported", [False, True])
@pytest.mark.parametrize("target", ["xnnpack", "micro"])
def test_the_page_has_the_same_lines_as_text(target, is_exported, tmp_path):
    model = nn.Sequential()
    model.add_module("<script>", nn.Conv2d(3, 3, 1))
    calibrated(model, x := images(), config=qat.Config(target=target, activations="int16"))
    report = qat.export(model, tmp_path / "model.tflite", check=False)
    qat.report(model, tmp_path / "page.html", [x], exported=report.path if is_exported else None)
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert ("in '<script>': it takes no int16" in page.text) == (target == "xnnpack")
    assert ("XNNPACK" in page.text) == (target == "xnnpack")
    assert all(line in page.text for line in report.delegation)
    assert "script" not in page.tags
