"""Calls of a model that leave no trace."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from qat.intercept.forward import evaluating
from qat.intercept.snapshot import taken_back
from qat.model.prepared import Prepared


@contextmanager
def isolated(prepared: Prepared) -> Iterator[None]:
    """Evaluation mode, after which buffers, attributes, plans and random state are as they were."""
    model, device = prepared.root.module, prepared.device()
    own = [vars(part) for part in (prepared, prepared.observer, prepared.observed, prepared.loaded)]
    tables = [*own, *(value for table in own for value in table.values() if type(value) is dict)]
    copies = [table.copy() for table in tables]
    try:
        with (
            torch.no_grad(),
            evaluating(model),
            taken_back(model),
            torch.autocast(device.type, enabled=False),
        ):
            yield
    finally:
        for table, before in zip(tables, copies, strict=True):
            for key in table.keys() - before.keys():
                del table[key]
            table.update(before)
