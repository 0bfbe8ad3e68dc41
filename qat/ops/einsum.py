"""`einsum` as matrix products. PyTorch's own way changes with each axis of size one."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.core.fallbacks import register_fallback

Labels = list[str]
_MOST_BATCH_AXES = 2


def _labels(term: str, spare: int) -> Labels:
    """An ellipsis has `spare` axes, which are numbered from the right."""
    before, dots, after = term.partition("...")
    return [*before, *[str(spare - axis) for axis in range(spare if dots else 0)], *after]


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[Labels], Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    spares = [x.dim() - len(t.replace("...", "")) for t, x in zip(terms, operands, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted([c for c in left if c.isalpha() and left.count(c) == 1]))
    inputs = [_labels(term, spare) for term, spare in zip(terms, spares, strict=True)]
    return inputs, _labels(right, max(spares))


def _arranged(x: Tensor, labels: Labels, wanted: Labels) -> Tensor:
    """With its axes in the wanted order, and one of size one for each label that it lacks."""
    order = [labels.index(label) for label in wanted if label in labels]
    shape = [x.shape[labels.index(label)] if label in labels else 1 for label in wanted]
    return (x if order == sorted(order) else x.permute(order)).reshape(shape)


def _summed(x: Tensor, labels: Labels, needed: Labels) -> tuple[Tensor, Labels]:
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return x.sum(axes) if axes else x, [label for label in labels if label in needed]


def _product(a: Tensor, own: Labels, b: Tensor, other: Labels, kept: Labels) -> tuple[Any, Labels]:
    if isinstance(a, nn.Parameter) and not isinstance(b, nn.Parameter):
        return _product(b, other, a, own, kept)
    is_weight = isinstance(b, nn.Parameter)
    (a, own), (b, other) = _summed(a, own, other + kept), _summed(b, other, own + kept)
    batch = [label for label in own if label in other and label in kept]
    inner = [label for label in own if label not in kept]
    rows, columns = [n for n in own if n not in other], [n for n in other if n not in own]
    if not inner:
        return _arranged(a, own, own + columns) * _arranged(b, other, own + columns), own + columns

    sizes = dict(zip(own, a.shape, strict=True))
    for label, size in zip(other, b.shape, strict=True):
        sizes[label] = sizes.get(label, 1) if size == 1 else size
    labels = batch + rows + columns
    shape = [sizes[label] for label in labels]

    def matrices(x: Tensor, given: Labels, *groups: Labels) -> Tensor:
        """With one axis for each group of labels."""
        wanted = [label for group in groups for label in group]
        x, full = _arranged(x, given, wanted), [sizes[label] for label in wanted]
        x = x if list(x.shape) == full else x.expand(full)
        return x.reshape([math.prod([sizes[label] for label in group]) for group in groups])

    if is_weight and not batch:  # so that each channel has a scale of its own
        lead = [[label] for label in rows] if len(rows) <= 3 else [rows]
        result = F.linear(matrices(a, own, *lead, inner), matrices(b, other, columns, inner))
    else:
        lead = [[label] for label in batch] if len(batch) <= _MOST_BATCH_AXES else [batch]
        result = matrices(a, own, *lead, rows, inner) @ matrices(b, other, *lead, inner, columns)
    return result.reshape(shape), labels


def _operands(given: Sequence[Any]) -> Sequence[Tensor]:
    return given[0] if isinstance(given[0], (list, tuple)) else given


def _has_no_diagonal(equation: str, *operands: Any) -> bool:
    inputs, _ = _parse(equation, _operands(operands))
    return all(len(set(labels)) == len(labels) for labels in inputs)


@register_fallback(torch.einsum, when=_has_no_diagonal)
def _einsum(equation: str, *given: Any) -> Tensor:
    operands = _operands(given)
    inputs, output = _parse(equation, operands)
    x, labels = operands[0], inputs[0]
    for i in range(1, len(operands)):
        kept = output + [label for later in inputs[i + 1 :] for label in later]
        x, labels = _product(x, labels, operands[i], inputs[i], kept)
    return _arranged(*_summed(x, labels, output), output)


@register_fallback(F.bilinear)
def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result = _einsum("...i,oij,...j->...o", input1, weight, input2)
    return result if bias is None else result + bias
