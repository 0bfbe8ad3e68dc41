import random
import re
from pathlib import Path

import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import nn

import qat
from qat.cli import main
from qat.tflite import vela
from tests.deploy.test_delegation import convolutions, looped, xnnpack
from tests.helpers import calibrated, exported, images
from tests.tflite.test_pieces import edited


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch):
    """Vela takes half a second to start, so it counts as missing unless a test wants it."""

    def run(content, *options, with_vela=False):
        if not with_vela:
            monkeypatch.setattr(vela, "is_installed", lambda: False)
        (path := tmp_path / "model.tflite").write_bytes(content)
        code = main(["bench", str(path), "--seconds", "0.001", *options])
        return code, *capsys.readouterr()

    return run


def rows(text, header):
    """A table's cells, without its times and shares."""
    lines = text.partition(f"  {header}  ")[2].partition("\n\n")[0].splitlines()[1:]
    cells = [re.split(r"\s{2,}", line.strip()) for line in lines]
    return [(*row[:2], row[-1]) for row in cells if row[1:]]


def mixed():
    config = xnnpack(qat.Rule("1", activations="int16"))
    return calibrated(convolutions(), images(), config=config)


def test_every_section(bench):
    pytest.importorskip("tflite_micro")
    pytest.importorskip("ethosu.vela")
    content = exported(mixed(), channels_last=True)
    code, out, err = bench(content, "--threads", "2", with_vela=True)
    assert (code, err) == (0, "")
    assert f"{len(content):,} bytes, made for target 'xnnpack'" in out
    assert "2 threads\nXNNPACK runs 2 of 5 ops, in 2 parts" in out
    assert re.search(r"Time: [\d.]+ [um]s a call on int8\[1,8,8,3\]", out)
    assert rows(out, "part") == [
        ("1", "XNNPACK", "1 CONV_2D"),
        ("2", "LiteRT", "2 QUANTIZE, 1 CONV_2D"),
        ("3", "XNNPACK", "1 CONV_2D"),
    ]
    assert sorted(row[0] for row in rows(out, "slowest layers")) == ["0", "1", "2"]
    assert re.search(r"Arena: [\d,]+ bytes", out)
    assert re.search(r"Vela: an estimated [\d,]+ cycles .*\n  No op is left on the CPU", out)


def test_layers_are_ranked_by_their_measured_time(bench, monkeypatch):
    times = dict(enumerate([1e-4, 1e-4, 5e-3, 1e-4, 7e-4]))
    monkeypatch.setattr("qat.deploy.benching.time_operators", lambda *_: times)
    _, out, _ = bench(exported(mixed(), channels_last=True))
    assert [row[0] for row in rows(out, "slowest layers")] == ["1", "2", "0"]
    assert "the ops take 6 ms, 87% of it on LiteRT's own kernels" in out
    assert "Vela: not measured. Estimating cycles needs Vela" in out


def test_each_signature_is_timed(bench):
    _, out, _ = bench(exported(mixed(), signatures={"wide": "1", "narrow": "2"}))
    assert re.findall(r"Signature (\w+): [\d.]+ [um]s a call", out) == ["wide", "narrow"]


def test_names_cannot_control_the_terminal(bench):
    model = nn.Sequential()
    model.add_module("a\x1b[2J\nb", nn.Conv2d(3, 3, 1))
    _, out, _ = bench(exported(calibrated(model, images())))
    assert "a?[2J?b" in out
    assert "\x1b" not in out


@pytest.mark.parametrize("name", ["kws_ref_model", "trained_lstm_int8"])
def test_other_converters_files(name, bench, real_data):
    code, out, _ = bench(real_data(f"tflite/{name}.tflite").read_bytes())
    assert code == 0
    assert ("LiteRT", "1 SOFTMAX") in [row[1:] for row in rows(out, "part")]
    assert "Not timed" not in out


def test_a_loop_that_never_ends_is_stopped(bench):
    def forever(model):
        condition = model.subgraphs[
            model.subgraphs[0].operators[loop].builtinOptions.condSubgraphIndex
        ]
        code = schema.BuiltinOperator.EQUAL
        model.operatorCodes.append(schema.OperatorCodeT(code, builtinCode=code, version=1))
        (compare,) = condition.operators
        compare.opcodeIndex, compare.inputs = len(model.operatorCodes) - 1, [compare.inputs[0]] * 2
        compare.builtinOptions, compare.builtinOptionsType = None, 0
        body = model.subgraphs[model.subgraphs[0].operators[loop].builtinOptions.bodySubgraphIndex]
        body.operators, body.outputs = [], body.inputs

    content = looped()
    main_graph = schema.ModelT.InitFromPackedBuf(content).subgraphs[0]
    kinds = [op.builtinOptionsType for op in main_graph.operators]
    loop = kinds.index(schema.BuiltinOptions.WhileOptions)
    code, out, _ = bench(edited(content, forever), "--timeout", "1")
    assert code == 0
    assert re.search(r"Time: not measured\. .* stopped after 1 s with no answer", out)
    assert "WHILE" in out
    assert "Arena: " in out


def test_a_loops_body_may_leave_its_shapes_to_its_caller(bench):
    def without_shapes(model):
        body = model.subgraphs[-1]
        for number in body.inputs:
            body.tensors[number].shape = []

    _, out, _ = bench(edited(looped(), without_shapes))
    assert "a call on int8" in out
    assert "body, which an op calls: it does not load alone" in out


def test_a_runtimes_abort_leaves_the_other_sections(bench):
    pytest.importorskip("tflite_micro")

    def with_a_scale_that_softmax_aborts_on(model):
        main = model.subgraphs[0]
        main.tensors[main.inputs[0]].quantization.scale = [1e-12]

    content = exported(calibrated(nn.Softmax(-1), torch.randn(2, 4)))
    code, out, err = bench(edited(content, with_a_scale_that_softmax_aborts_on))
    assert (code, err) == (0, "")
    assert "a call on int8[1,4]" in out
    assert re.search(r"Arena: not measured.* ended its process .*\n\nVela: ", out)


def test_a_file_that_no_runtime_takes_is_an_error(bench):
    def unknown(model):
        for code in model.operatorCodes:
            code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
            code.customCode = "mine"

    code, out, err = bench(edited(exported(mixed()), unknown))
    assert (code, out.count("not measured")) == (1, 3)
    assert "mine" in out
    assert re.fullmatch(r"qat: error: no runtime could take \S+ See .*#a-runtime-fails\n", err)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda _: b"", "not a TFLite file"),
        (lambda _: random.Random(0).randbytes(999), "not a TFLite file"),
        (lambda good: good[:8] + random.Random(0).randbytes(999), "truncated or damaged"),
        (lambda good: good[: len(good) // 2], "truncated or damaged"),
        (lambda good: good[:99] + bytes([good[99] ^ 1]) + good[100:], "fails its checksum"),
    ],
)
def test_a_damaged_file_gets_one_line(damage, message, bench):
    code, out, err = bench(damage(exported(mixed())))
    (line,) = err.splitlines()
    assert (code, out, message in line) == (1, "", True)


def test_a_huge_file_is_not_read(tmp_path, capsys):
    with Path(path := tmp_path / "huge.tflite").open("wb") as file:
        file.write(b"\x10\0\0\0TFL3")
        file.truncate(2**31)
    assert main(["bench", str(path)]) == 1
    assert capsys.readouterr().err.endswith(
        "2,147,483,648 bytes, and bench takes files under 2 GiB. "
        "See exact-qat's docs/troubleshooting.md#the-file-is-damaged-or-foreign\n"
    )
