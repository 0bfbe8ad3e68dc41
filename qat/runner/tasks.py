"""What a recipe's model is trained for: how data is batched, and how predictions are scored."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from qat.errors import QatError
from qat.intercept.pytrees import map_tensors
from qat.runner.items import as_targets, collate
from qat.runner.ranks import ALONE, Ranks
from qat.runner.recipe import Recipe

Loader = DataLoader[Any]


class Loaders(NamedTuple):
    train: Loader
    validation: Loader | None
    test: Loader


class Classification:
    """The model returns logits with the classes on the second axis."""

    class_axis = 1

    def batches(
        self, dataset: Any, size: int, training: bool, ranks: Ranks = ALONE, seed: int = 0
    ) -> Loader:
        """For training, this rank's share. Every rank gets as many batches of `size` items."""
        if not training:
            return DataLoader(dataset, size)
        shard: DistributedSampler[Any] | None = None
        if ranks.count > 1:
            shard = DistributedSampler(dataset, ranks.count, ranks.own, seed=seed % 2**63)
        # Batch norm cannot train on a last batch of one.
        length = len(shard or dataset)
        is_one_over = length > size and length % size == 1
        return DataLoader(dataset, size, shard is None, shard, drop_last=is_one_over)

    def forward(self, model: nn.Module, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """The logits, and what to pass along with the next batch."""
        return model(x), None

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, as_targets(labels, logits))

    def distance(self, logits: Tensor, taught: Tensor, temperature: float) -> Tensor:
        """The loss of distillation, scaled so that its gradient is alike at any temperature."""
        own, wanted = ((each / temperature).log_softmax(1) for each in (logits, taught))
        return (
            F.kl_div(own, wanted, reduction="none", log_target=True).sum(1).mean() * temperature**2
        )

    def scores(self, logits: Tensor, labels: Tensor) -> dict[str, float]:
        targets = as_targets(labels, logits)
        classes = targets.argmax(1) if targets.is_floating_point() else targets
        return {"accuracy": float((logits.argmax(1) == classes).cpu().double().mean())}


class LanguageModel(Classification):
    """Items are consecutive pieces of one text, and `model(tokens, state)` returns (logits, state).

    Each row of a batch goes on where it stopped in the batch before, and gradients stop there.
    """

    class_axis = -1

    def batches(
        self, dataset: Any, size: int, training: bool, ranks: Ranks = ALONE, seed: int = 0
    ) -> Loader:
        rows = min(size, len(dataset) // ranks.count) * ranks.count
        places = torch.arange(len(dataset) // rows * rows).view(rows, -1)[ranks.own :: ranks.count]
        if training:
            return DataLoader(dataset, batch_sampler=places.T.tolist())
        joined = [
            tuple(part.flatten(0, 1) for part in collate([dataset[i] for i in row], torch.float64))
            for row in places.tolist()
        ]
        return DataLoader(joined, len(places))  # type: ignore[arg-type]

    def forward(self, model: nn.Module, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        logits, state = model(x, state)
        return logits, map_tensors(lambda _, part: part.detach(), state)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return super().loss(logits.flatten(0, 1), labels.flatten(0, 1))

    def distance(self, logits: Tensor, taught: Tensor, temperature: float) -> Tensor:
        return super().distance(logits.flatten(0, 1), taught.flatten(0, 1), temperature)

    def scores(self, logits: Tensor, labels: Tensor) -> dict[str, float]:
        bits = float(self.loss(logits, labels)) / math.log(2)
        return {
            **super().scores(logits.flatten(0, 1), labels.flatten(0, 1)),
            "bits_per_token": bits,
        }


TASKS = {"classification": Classification(), "language_model": LanguageModel()}


def make_loaders(
    splits: Any, recipe: Recipe, ranks: Ranks = ALONE, dtype: torch.dtype = torch.float32
) -> Loaders:
    if not (
        isinstance(splits, Mapping) and all(_has_items(splits.get(s)) for s in ("train", "test"))
    ):
        raise QatError(
            f"{recipe.data} must return a dict with 'train' and 'test' datasets, "
            "which can be indexed and are not empty"
        )
    item = splits["test"][0]
    if not isinstance(item, (tuple, list)) or len(item) != 2:
        raise QatError(f"each item of the datasets from {recipe.data} must be (input, label)")
    if len(splits["train"]) < ranks.count:
        raise QatError(f"{recipe.data} has fewer training items than the {ranks.count} processes")
    task, size, validation = TASKS[recipe.task], recipe.batch_size, splits.get("validation")
    loaders = Loaders(
        task.batches(splits["train"], math.ceil(size / ranks.count), True, ranks, recipe.seed),
        task.batches(validation, size, False) if _has_items(validation) else None,
        task.batches(splits["test"], size, False),
    )
    for loader in filter(None, loaders):
        loader.collate_fn = functools.partial(collate, dtype=dtype)
    return loaders


def _has_items(dataset: Any) -> bool:
    return (
        isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset) and len(dataset) > 0
    )


@torch.no_grad()
def predictions(predict: Callable[[Tensor], Tensor], loader: Iterable[Any]) -> list[Tensor]:
    """The logits and the labels of a whole split."""
    return list(map(torch.cat, zip(*((predict(x), labels) for x, labels in loader), strict=True)))
