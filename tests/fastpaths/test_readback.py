import math

import torch

from qat.fastpaths.program_cache import Original
from qat.fastpaths.readback import Readback


def constants(count):
    return [(x, Original(x)) for x in (torch.randn(2, 3) for _ in range(count))]


def after_reading(pairs):
    known = Readback()
    known.read([], [original for _, original in pairs], [torch.ones(1)])
    return known


def test_it_answers_for_rows_operands_and_each_group_of_constants(monkeypatch):
    monkeypatch.setattr("qat.kernels.checking._MOST_AT_ONCE", 12)
    known, pairs, rows = Readback(), constants(5), torch.randn(2, 3).unbind()
    pairs[2][0].data[1, 1] += 1
    operands = [torch.ones(2), torch.tensor([1, math.inf])]
    known.read(rows, [original for _, original in pairs], operands)
    assert [known.is_finite(None, x) for x in operands] == [True, False]
    assert [known.is_unchanged(*pair) for pair in pairs] == [True, True, False, False, True]
    assert [known.row(row) for row in rows] == [tuple(row.tolist()) for row in rows]


def test_it_forgets_what_the_model_may_have_written_through_any_view():
    known = after_reading(pairs := constants(2))
    known.finite.add(0)
    known.distrust([pairs[0][0].data[1:]])
    assert [known.is_unchanged(*pair) for pair in pairs] == [False, True]
    assert not known.finite


def test_every_view_of_finite_memory_is_known_until_one_is_written():
    known, states = Readback(), torch.zeros(2, 3)
    known.read([], [], [states[0]])
    assert known.is_finite(None, states[1])
    assert not known.is_finite(None, states.clone())
    assert not known.is_finite(None, states.view(torch.float16))
    known.note_write(states[0])
    assert not known.is_finite(None, states[1])


def test_a_weight_whose_memory_was_freed_is_not_read():
    pairs = constants(2)
    pairs[0][0].untyped_storage().resize_(0)  # as FSDP leaves it between its uses
    known = after_reading(pairs)
    assert [known.is_unchanged(*pair) for pair in pairs] == [False, True]


def test_a_new_view_is_known_only_if_it_is_the_same_part_of_the_same_memory():
    weight = torch.randn(4, 2)
    original = Original(weight[:2])
    known = after_reading([(None, original)])
    views = weight[:2], weight[2:], weight[:2].T, weight[:1], weight.clone()[:2]
    assert [known.is_unchanged(x, original) for x in views] == [True, False, False, False, False]
