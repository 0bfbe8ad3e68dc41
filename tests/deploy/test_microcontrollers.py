"""C arrays, the tensor arena, and Arm's compiler for its NPUs."""

import re
import shutil
import subprocess
import sys

import pytest
import torch

import qat
from qat.tflite.c_array import method
from qat.tflite.reader import read
from qat_recipes.models import RecurrentSpotter, ds_cnn
from tests.helpers import Net, calibrated, exported, images, op_counts, small_cnn

MICRO = qat.Config(target="micro")
# As much of TensorFlow Lite Micro's header as the source uses. Each op prints its name.
RESOLVER = """
#include <cstdio>
enum TfLiteStatus {{ kTfLiteOk, kTfLiteError }};
#define TF_LITE_ENSURE_STATUS(status) if ((status) != kTfLiteOk) return kTfLiteError
namespace tflite {{
template <unsigned Room> struct MicroMutableOpResolver {{
  unsigned used = 0;
  TfLiteStatus Add(const char* op) {{ puts(op); return ++used > Room ? kTfLiteError : kTfLiteOk; }}
  {}
}};
}}
"""
PROGRAM = """
#include <cstdint>
#include "{0}"
int main(int, char** argv) {{
  {1}_resolver resolver;
  fwrite({1}_data, 1, {1}_size, fopen(argv[1], "wb"));
  return {1}_add_ops(resolver) + reinterpret_cast<uintptr_t>({1}_data) % 16;
}}
"""
METHODS = {
    "TRANSPOSE": "AddTranspose",
    "CONV_2D": "AddConv2D",
    "MAX_POOL_2D": "AddMaxPool2D",
    "RESHAPE": "AddReshape",
    "FULLY_CONNECTED": "AddFullyConnected",
}


def run_program(folder, source, prefix):
    header = folder / "tensorflow/lite/micro/micro_mutable_op_resolver.h"
    header.parent.mkdir(parents=True)
    methods = (f'TfLiteStatus {m}() {{ return Add("{op}"); }}' for op, m in METHODS.items())
    header.write_text(RESOLVER.format("\n".join(methods)))
    (folder / "main.cc").write_text(PROGRAM.format(source, prefix), encoding="utf-8")
    command = ["c++", "-std=c++17", "-Wall", "-Werror", "-I.", "main.cc", "-o", "main"]
    subprocess.run(command, cwd=folder, check=True)
    printed = subprocess.check_output([folder / "main", folder / "copy.tflite"], text=True)
    return set(printed.split()), (folder / "copy.tflite").read_bytes()


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize(
    ("name", "prefix"), [("kws.h", "kws"), ("2 words-ü.cc", "model_2_words_ufc")]
)
def test_a_c_array_compiles_to_the_aligned_file_and_its_ops(name, prefix, tmp_path):
    odd = "*/ \n#error in a name\\"
    model = calibrated(Net(lambda m, x: {odd: m.cnn(x)}, cnn=small_cnn()), images(), config=MICRO)
    report = qat.export(model, tmp_path / name)
    assert run_program(tmp_path, name, prefix) == (set(report.ops), exported(model))
    assert read(report.path).content == exported(model)


def test_resolver_methods_with_names_of_their_own():
    codes = "BATCH_MATMUL", "L2_NORMALIZATION", "PADV2", "SELECT_V2", "PRELU"
    names = "AddBatchMatMul", "AddL2Normalization", "AddPadV2", "AddSelectV2", "AddPrelu"
    assert tuple(map(method, codes)) == names


def test_a_c_array_for_another_target_is_refused(tmp_path):
    with pytest.raises(qat.QatError, match=r"Config\(target='micro'\)"):
        qat.export(calibrated(small_cnn(), images()), tmp_path / "model.h")


def test_the_arena_is_enough_and_no_larger_than_it_must_be(tmp_path):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    model = calibrated(ds_cnn(), torch.randn(2, 1, 49, 10), config=MICRO)
    report = qat.export(model, tmp_path / "model.tflite")
    assert f"{report.arena_bytes:,} bytes" in str(report)
    runtime.Interpreter.from_file(report.path, arena_size=report.arena_bytes).invoke()
    with pytest.raises(RuntimeError):
        runtime.Interpreter.from_file(report.path, arena_size=int(0.95 * report.arena_bytes))


@pytest.mark.parametrize("streaming", [False, True], ids=["DS-CNN", "GRU"])
def test_vela_maps_the_whole_model_to_the_npu(streaming, tmp_path):
    pytest.importorskip("ethosu.vela")
    model = RecurrentSpotter("GRU") if streaming else ds_cnn()
    calibrated(model, torch.randn(4, 1, 49, 10), config=MICRO)
    path = qat.export(model, tmp_path / "model.tflite", streaming=streaming).path
    options = ["--accelerator-config", "ethos-u55-128", "--output-dir", tmp_path]
    printed = subprocess.check_output([sys.executable, "-m", "ethosu.vela", path, *options])
    assert re.search(rb"CPU operators = 0\b", printed)
    assert op_counts((tmp_path / "model_vela.tflite").read_bytes()) == {"CUSTOM:ethos-u": 1}
