"""Whether edits to the parameters have left the float model computing what it did.

Plans show only what the file does. A head that only training calls, or a weight that is computed
from an edited one, is in none of them.
"""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from qat.checks.distance import OutputNoise
from qat.checks.isolation import isolated
from qat.intercept.pytrees import plain_tensors
from qat.torch_compat.modules import parameter_table
from qat.tuning.sample import Sample

# What rounding alone stays above. A GPU may multiply float32 with ten bits.
_SAME_DB, _SAME_ON_GPU_DB, _SAME_IN_HALF_DB = 70, 45, 20


class FloatFunction:
    """The results on one batch, in evaluation and in training."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._expected = self._results()

    def is_same(self) -> bool:
        """False too if there is no telling, as when training needs labels."""
        if self._expected is None or (found := self._results()) is None:
            return False
        noise, model = OutputNoise(), self._sample.prepared.model
        noise.add(self._expected, found)
        least = _SAME_DB if self._sample.prepared.device().type == "cpu" else _SAME_ON_GPU_DB
        if any(x.dtype in (torch.float16, torch.bfloat16) for x in model.parameters()):
            least = _SAME_IN_HALF_DB
        return noise.snr_db is None or noise.snr_db > least

    def _results(self) -> dict[str, Tensor] | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                return plain_tensors([self._called(is_training) for is_training in (False, True)])
        except Exception:
            return None

    def _called(self, is_training: bool) -> list[Tensor]:
        """Each call draws the same random numbers, since it is taken back."""
        prepared, (batch,) = self._sample.prepared, self._sample.batches(1)
        modules = list(prepared.model.modules())
        with isolated(prepared), prepared.as_in_a_file(), _on_copied_parameters(modules):
            for module in modules:  # a batch norm may refuse to train on one row
                module.training = is_training and not hasattr(module, "running_mean")
            results = plain_tensors(prepared.run_in_float(prepared.root, batch)).values()
            # Such as a loss that the training loop reads from the model.
            kept = (x for m in modules for x in vars(m).values() if type(x) is Tensor)
            return [x.clone() for x in (*results, *kept)]


@contextlib.contextmanager
def _on_copied_parameters(modules: list[nn.Module]) -> Iterator[None]:
    """Training may write to them, as it does to a codebook."""
    tables = [(table, dict(table)) for table in map(parameter_table, modules)]
    try:
        for table, own in tables:
            table.update(
                {n: nn.Parameter(x.clone(), False) for n, x in own.items() if x is not None}
            )
        yield
    finally:
        for table, own in tables:
            table.update(own)
