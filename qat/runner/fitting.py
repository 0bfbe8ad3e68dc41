"""The training loop of a recipe's two phases."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DistributedSampler
from tqdm import tqdm

from qat.diagnosis.logging import log
from qat.errors import QatError
from qat.model.install import prepared_state
from qat.runner.progress import Progress
from qat.runner.ranks import ALONE, Ranks
from qat.runner.recipe import FloatPhase, QatPhase
from qat.runner.tasks import Classification, Loader, Loaders, predictions
from qat.training import freeze


@dataclass
class Trainer:
    task: Classification
    loaders: Loaders
    ranks: Ranks = ALONE
    progress: Progress | None = None
    writer: Any = None  # TensorBoard's, on the first rank

    def fit(self, model: nn.Module, phase: FloatPhase, teacher: nn.Module | None = None) -> None:
        name, count = "qat" if isinstance(phase, QatPhase) else "float", len(self.loaders.train)
        steps, wrapped = phase.epochs * count, self.ranks.wrap(model)
        optimizer = torch.optim.AdamW(model.parameters(), phase.lr, weight_decay=phase.weight_decay)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, max(steps, 1))
        parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
        parts.update({} if teacher is None else {"teacher": teacher})
        done = self.progress.restore(name, parts) if self.progress else 0
        is_quiet = self.writer is None
        with tqdm(
            None, name, steps, mininterval=0.5, disable=is_quiet, initial=done * count
        ) as bar:
            for epoch in range(done, phase.epochs):
                if isinstance(phase, QatPhase):
                    _schedule_quantization(model, phase, epoch)
                total, state = torch.zeros((), device=self.ranks.device), (None, None)
                wrapped.train()
                for batch in self.batches(epoch):
                    loss, state = self._loss(wrapped, teacher, phase, batch, state)
                    if schedule.last_epoch == 0 and not self.ranks.mean(loss.detach()).isfinite():
                        raise QatError(
                            f"the loss is not finite before the first step of the {name} phase. "
                            "Look in the model for an op that overflows or gives NaN on this data."
                        )
                    optimizer.zero_grad()
                    loss.backward()
                    if phase.clip_norm:
                        nn.utils.clip_grad_norm_(model.parameters(), phase.clip_norm)
                    optimizer.step()
                    schedule.step()
                    total += loss.detach()
                    bar.update()
                total = self.ranks.mean(total)
                if not total.isfinite():
                    raise QatError(f"the loss is not finite in epoch {epoch + 1}. Lower {name}.lr.")
                self.ranks.share_buffers(model)  # so that the first rank's model is everyone's
                if not is_quiet:
                    figures = self._record(model, name, epoch + 1, float(total) / count, batch[0])
                    bar.set_postfix(figures, refresh=False)
                if self.progress:
                    self.progress.save(name, epoch + 1, parts)

    def batches(self, epoch: int) -> Loader:
        if isinstance(self.loaders.train.sampler, DistributedSampler):
            self.loaders.train.sampler.set_epoch(epoch)
        return self.loaders.train

    def predictor(self, model: nn.Module) -> Callable[[Tensor], Tensor]:
        return lambda x: self.task.forward(model, x.to(self.ranks.device))[0].cpu()

    def scores(self, model: nn.Module, loader: Loader) -> dict[str, float]:
        return self.task.scores(*predictions(self.predictor(model.eval()), loader))

    def _loss(
        self, model: nn.Module, teacher: nn.Module | None, phase: FloatPhase, batch: Any, state: Any
    ) -> tuple[Tensor, Any]:
        x, labels = (part.to(self.ranks.device) for part in batch)
        logits, own_state = self.task.forward(model, x, state[0])
        loss = self.task.loss(logits, labels)
        if teacher is None or not isinstance(phase, QatPhase):
            return loss, (own_state, None)
        with torch.no_grad():
            taught, teachers_state = self.task.forward(teacher.eval(), x, state[1])
        distance = self.task.distance(logits, taught, phase.temperature)
        return loss.lerp(distance, phase.distillation), (own_state, teachers_state)

    def _record(
        self, model: nn.Module, name: str, epoch: int, loss: float, x: Tensor
    ) -> dict[str, float]:
        figures = {"loss": loss}
        if self.loaders.validation:
            scores = self.scores(model, self.loaders.validation)
            figures.update({f"validation_{key}": value for key, value in scores.items()})
        for key, value in figures.items():
            self.writer.add_scalar(f"{name}/{key}", value, epoch)
        if name == "qat":
            log(model, self.writer, epoch, x)
        self.writer.flush()
        return figures


def _schedule_quantization(model: nn.Module, phase: QatPhase, epoch: int) -> None:
    prepared_state(model).is_delayed = epoch < phase.delay_epochs
    if epoch >= phase.epochs - phase.freeze_epochs:
        freeze(model)
