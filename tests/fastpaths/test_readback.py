import math

import torch

from qat.fastpaths import readback
from qat.fastpaths.readback import Readback


def constants(count):
    return [(x, x.clone()) for x in (torch.randn(2, 3) for _ in range(count))]


def test_it_answers_for_rows_operands_and_each_group_of_constants(monkeypatch):
    monkeypatch.setattr(readback, "_MOST_AT_ONCE", 12)
    known, pairs, rows = Readback(), constants(5), torch.randn(2, 3).unbind()
    pairs[2][0].data[1, 1] += 1
    assert known.read(rows, pairs, [torch.ones(2), torch.tensor([1, math.inf])]) == [True, False]
    assert [known.is_unchanged(*pair) for pair in pairs] == [True, True, False, False, True]
    assert [known.row(row) for row in rows] == [tuple(row.tolist()) for row in rows]


def test_it_forgets_what_the_model_may_have_written_through_any_view():
    known, pairs = Readback(), constants(2)
    known.read([], pairs, [torch.ones(1)])
    known.finite.add(0)
    known.distrust([pairs[0][0].data[1:]])
    assert [known.is_unchanged(*pair) for pair in pairs] == [False, True]
    assert not known.finite


def test_a_weight_whose_memory_was_freed_is_not_read():
    known, pairs = Readback(), constants(2)
    pairs[0][0].untyped_storage().resize_(0)  # as FSDP leaves it between its uses
    known.read([], pairs, [torch.ones(1)])
    found = [known.is_unchanged(*pair) for pair in pairs]
    assert found == [False, True]
