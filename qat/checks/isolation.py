"""Calls of a model that leave no trace."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from qat.intercept.forward import evaluating
from qat.model.prepared import Prepared
from qat.model.snapshot import snapshot
from qat.torch_compat.modules import buffer_table


@contextmanager
def isolated(prepared: Prepared) -> Iterator[None]:
    """Evaluation mode, after which buffers, attributes, plans and random state are as they were."""
    model, device = prepared.root.module, prepared.device()
    own = [vars(part) for part in (prepared, prepared.observer, prepared.observed, prepared.loaded)]
    tables = [*own, *(value for table in own for value in table.values() if type(value) is dict)]
    tables += [
        table for module in model.modules() for table in (vars(module), buffer_table(module))
    ]
    copies, undo = [table.copy() for table in tables], snapshot(model, device)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.no_grad(), evaluating(model), torch.autocast(device.type, enabled=False):
            yield
    finally:
        for table, before in zip(tables, copies, strict=True):
            for key in table.keys() - before.keys():
                del table[key]
            table.update(before)
        undo()
        random.setstate(python_state)
        np.random.set_state(numpy_state)
