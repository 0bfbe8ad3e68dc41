from pathlib import Path

from qat.op_table import op_page


def test_the_published_table_is_current():
    assert (Path(__file__).parents[1] / "docs/ops.md").read_text(encoding="utf-8") == op_page()
