"""The code in the manual runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import qat
from tests.helpers import calibrated, trained

ROOT = Path(__file__).parents[1]
PAGES = {p.name: p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
BLOCKS = {
    name: blocks
    for name, path in PAGES.items()
    if (blocks := re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL))
}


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


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    links = re.findall(
        r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text(encoding="utf-8")
    )
    for name, anchor in links:
        text = (PAGES[page].parent / (name or page)).read_text(encoding="utf-8")
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in text.lower()
