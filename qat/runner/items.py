"""A recipe's data: the forms that are taken, and one reading of all of it before any training."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.data import default_collate

from qat.errors import QatError

IGNORED = -100  # the label that `cross_entropy` skips
_AT_ONCE = 256


def collate(items: Sequence[Any], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A batch of inputs, in the model's type if they are floating, and of labels."""
    if not all(isinstance(item, (tuple, list)) and len(item) == 2 for item in items):
        raise QatError("each item of the datasets must be (input, label)")
    x, labels = (_stacked([item[i] for item in items], n) for i, n in enumerate(("input", "label")))
    if x.is_floating_point():
        x = x.to(dtype)
    for part, name in (x, "input"), (labels, "label"):
        if part.is_floating_point() and not part.isfinite().all():
            raise QatError(f"the {name} holds NaN or infinity. Mend the data, or leave it out.")
    return x, labels


def _stacked(values: list[Any], name: str) -> Tensor:
    try:
        if isinstance(values[0], (tuple, list)):  # which would be collated column by column
            values = [torch.as_tensor(value) for value in values]
        batch = default_collate(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise QatError(f"each {name} must be a number or an array of one shape: {error}") from error
    if not isinstance(batch, Tensor):
        kind = type(values[0]).__name__
        raise QatError(f"each {name} must be a number or an array, not a {kind}")
    return batch


def as_targets(labels: Tensor, logits: Tensor) -> Tensor:
    """What `cross_entropy` takes: class numbers in int64, or else probabilities."""
    if labels.shape == logits.shape and logits.shape[1] > 1:
        return labels.to(logits.dtype)
    return labels.reshape(len(logits), *logits.shape[2:]).long()


def check_split(split: Any, name: str, dtype: torch.dtype, logits: Tensor, class_axis: int) -> None:
    """Raise for the first item that does not suit a model which returns such `logits`."""
    for start in range(0, len(split), _AT_ONCE):
        items = [split[index] for index in range(start, min(start + _AT_ONCE, len(split)))]
        try:
            _check_labels(collate(items, dtype)[1], logits, class_axis)
        except QatError:
            for index, item in enumerate(items, start):
                try:
                    _check_labels(collate([item], dtype)[1], logits, class_axis)
                    collate([items[0], item], dtype)
                except QatError as error:
                    raise QatError(f"item {index} of the {name} split: {error}") from error
            raise


def _check_labels(labels: Tensor, logits: Tensor, class_axis: int) -> None:
    classes, values = logits.shape[class_axis], labels.cpu().double()
    if labels.dim() == logits.dim() and labels.shape[class_axis] == classes > 1:
        # The slack is for probabilities that were rounded to half precision.
        if (values < 0).any() or ((values.sum(class_axis) - 1).abs() > 0.01).any():
            raise QatError(
                "a label with a value per class must be one-hot, or probabilities that sum to 1"
            )
        return
    places = logits.select(class_axis, 0)
    if labels.dim() == logits.dim():
        values = values.squeeze(class_axis)
    if values.dim() != places.dim():
        raise QatError(
            f"the label has shape {list(labels.shape[1:])}, and the model's logits have "
            f"{list(logits.shape[1:])}. Give a class number, or one value for each class."
        )
    is_class = (values == values.round()) & (values >= 0) & (values < classes)
    if len(wrong := values[~is_class & (values != IGNORED)]):
        _refuse_class(float(wrong[0]), classes)


def _refuse_class(label: float, classes: int) -> NoReturn:
    advice = " If the labels count from 1, subtract 1." if label == classes else ""
    raise QatError(
        f"the label is {label:g}, and the model's classes are 0 to {classes - 1}.{advice}"
    )
