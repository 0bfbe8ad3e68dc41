import math

import pytest
import torch

from qat.kernels import checking
from qat.kernels.checking import Span, faults_in


def span_of(x):
    return Span(x.untyped_storage(), x.storage_offset() * x.itemsize, x.clone())


@pytest.mark.parametrize("fault", [math.nan, -math.inf])
def test_the_kernel_finds_what_the_plain_code_does(gpu, fault, monkeypatch):
    monkeypatch.setattr(checking, "_MOST_AT_ONCE", 1)
    whole, long = torch.randn(4, 5, device=gpu), torch.randn(40_000, device=gpu)
    spans = [span_of(x) for x in (*whole[1:], whole.T, long, long[:-1])]
    rows, operands = torch.randn(2, 3, device=gpu), [long, whole[2], whole[0], whole[1], whole]
    values = rows.flatten().tolist()
    assert faults_in(rows.unbind(), operands, spans) == (values, [False] * 5, [False] * 6)
    whole[2, 4] = long[-1] = fault
    expected = values, [True, True, False, False, True], [False, True, False, True, True, False]
    assert faults_in(rows.unbind(), operands, spans) == expected
    assert checking._reference(rows.unbind(), operands, spans) == expected
    assert faults_in(rows.unbind(), [], []) == (values, [], [])


def test_the_plain_code_answers_for_each_group_of_constants(monkeypatch):
    monkeypatch.setattr(checking, "_MOST_AT_ONCE", 12)
    constants = torch.randn(5, 6)
    spans = list(map(span_of, constants))
    constants[2, 4] += 1
    assert faults_in([], [torch.ones(1)], spans)[2] == [False, False, True, True, False]
