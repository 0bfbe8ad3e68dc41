"""The code in the manual runs, and its links lead somewhere.

A block that is marked `py` needs another library's trainer, and has a test of its own.
So has each tutorial's code.
"""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import qat
from tests.helpers import calibrated, run_python, trained

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
BLOCKS = {
    name: blocks
    for name, path in PAGES.items()
    if not name.startswith("docs/tutorials/")
    and (blocks := re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL))
}
NEW_FILES = BLOCKS.pop("CONTRIBUTING.md")  # each starts with its path, in a comment
USES_THE_NEW_FILES = """
import pytest, torch, qat
from qat.op_table import op_page
from tests.helpers import Net, check_model, ranges, trained

def model():
    return Net(lambda m, x: m.dense(x).erf_(), dense=torch.nn.Linear(8, 4))

torch.manual_seed(0)
x, config = torch.randn(16, 8), qat.Config(target="micro_int8", range_estimator="peak_hold")
check_model(model(), x, config=config, steps=3)
with pytest.raises(qat.QatError, match="no int8 kernel for int4 weights on target 'micro_int8'"):
    qat.prepare(model(), x, qat.Config(weights="int4", target="micro_int8"))

prepared = trained(trained(qat.prepare(model(), x, config), x, steps=1), x / 2, steps=1)
assert ranges(prepared)["input input_0"][1] == 0.99 * x.max()
report = qat.verify(prepared, qat.export(prepared, "model.tflite").path, [x])
assert (report.target, report.elements, report.mismatches) == ("micro_int8", 64, 0)
assert "| erf | erf | observed | int8 | int8 | int8 | int8 |" in op_page()
"""


class Spotter(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 6))
        self.rnn, self.head = nn.LSTM(6, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.rnn(self[0](x))[0][:, -1])


@pytest.mark.parametrize("page", BLOCKS)
def test_each_block_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x = torch.randn(8, 5, 4)
    with SummaryWriter("logs") as writer:
        for block in BLOCKS[page]:
            given = {
                **{"qat": qat, "torch": torch, "writer": writer, "step": 0, "batch": x},
                **{"batches": [x], "loader": [(x, None)], "train": lambda m: trained(m, x)},
                "train_step": lambda model, x, _: trained(model, x),
                "model": Spotter() if "qat.prepare(" in block else calibrated(Spotter(), x),
            }
            exec(block, given)
            printed = capsys.readouterr().out
            assert ("0 of 24 elements differ" in printed) == ("qat.verify(" in block)


def test_an_op_a_target_and_an_observer_are_each_one_new_file(tmp_path):
    pytest.importorskip("tflite_micro")
    shutil.copytree(ROOT / "qat", tmp_path / "qat", ignore=shutil.ignore_patterns("__pycache__"))
    assert len(NEW_FILES) == 3
    for block in NEW_FILES:
        with (tmp_path / block.splitlines()[0].removeprefix("# ")).open("x") as file:
            file.write(block)
    run_python(USES_THE_NEW_FILES, tmp_path, QAT_FAST_PATHS="0")


def test_the_file_has_the_integers_of_the_worked_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (block,), given = BLOCKS["docs/scheme.md"], {"qat": qat, "torch": torch}
    exec(block, given)
    file = Interpreter("layer.tflite")
    (output,) = file.get_signature_runner()(input=np.int8([[95, -78, 52]])).values()
    tensors = {tensor["name"]: tensor for tensor in file.get_tensor_details()}

    assert tensors["input"]["quantization"] == (np.float32(0.01), -28)
    assert tensors["linear.weight"]["quantization"] == (np.float32(0.0100000026), 0)
    assert file.get_tensor(tensors["linear.weight"]["index"]).tolist() == [[50, -127, 33]]
    assert file.get_tensor(tensors["linear.bias"]["index"]).tolist() == [1000]
    assert output.item() == -47
    assert given["layer"](given["x"]).item() == pytest.approx(1.62)


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)


def links(path):
    """The file and the anchor of each link within the repository."""
    found = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(path))
    return [((path.parent / (name or path.name)).resolve(), anchor) for name, anchor in found]


def anchors(path):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    found = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    return {f"{name}-1" if name in found[:i] else name for i, name in enumerate(found)}


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for path, anchor in links(PAGES[page]):
        assert path.exists()
        assert not anchor or anchor in anchors(path)


def test_the_readme_leads_to_every_page():
    linked = {path for path, _ in links(PAGES["README.md"])}
    assert {name for name, path in PAGES.items() if path.resolve() not in linked} <= {"README.md"}
