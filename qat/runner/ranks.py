"""The processes of one `qat run`: several under `torchrun`, and otherwise one."""

import gc
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qat.errors import QatError


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    own: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return self.own == 0

    def wrap(self, model: nn.Module) -> nn.Module:
        if self.count == 1:
            return model
        # The option also keeps the order of summation the same in a resumed run.
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)

    def mean(self, x: Tensor) -> Tensor:
        share = x / self.count
        if self.count > 1:
            dist.all_reduce(share)
        return share

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def share_state(self, model: nn.Module) -> None:
        """Every rank loads the first one's `state_dict`, whose keys the others may lack."""
        if self.count > 1:
            own = {k: x.cpu() for k, x in model.state_dict().items()} if self.is_first else None
            model.load_state_dict(self.gather(own)[0])

    def share_buffers(self, model: nn.Module) -> None:
        for buffer in model.buffers() if self.count > 1 else ():
            dist.broadcast(buffer, 0)


ALONE = Ranks(torch.device("cpu"))


@contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    """This process among those that `torchrun` started, each on a GPU of its own if on any."""
    if "LOCAL_RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield Ranks(device)
        return
    if device.type == "cuda":
        index = int(os.environ["LOCAL_RANK"])
        if device.index is not None or index >= torch.cuda.device_count():
            raise QatError(
                "each process needs a GPU of its own. Set device=cuda, with no number, and start "
                f"at most {torch.cuda.device_count()} on this machine."
            )
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
    # Whatever still holds the group at exit keeps its threads running, and they may then abort the
    # process. This module would, if imported later, in its default arguments; so would a wrapper.
    importlib.import_module("torch.distributed.nn.functional")
    try:
        dist.init_process_group(dist.get_default_backend_for_device(device))
    except (ValueError, RuntimeError) as error:
        raise QatError(f"cannot join the other processes: {error}") from error
    try:
        yield Ranks(device, dist.get_rank(), dist.get_world_size())
    finally:
        gc.collect()
        dist.destroy_process_group()
