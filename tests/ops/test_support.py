from pathlib import Path

from qat.ops.support import support_page


def test_the_published_table_is_current():
    assert (Path(__file__).parents[2] / "docs/ops.md").read_text(encoding="utf-8") == support_page()
