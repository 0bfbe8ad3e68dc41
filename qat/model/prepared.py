"""A prepared model's state as it is called, stored, pickled and copied."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qat.config import Config, Rule, config_fields
from qat.intercept.forward import Arguments, PatchedForward
from qat.intercept.pytrees import objects_in
from qat.intercept.snapshot import on_copies
from qat.model import calls, checkpoint
from qat.model.averaging import Follower
from qat.model.loaded_ranges import LoadedRanges
from qat.model.loss_calls import LossForward, find_loss_call
from qat.model.replaced_forward import warn_if_stripped
from qat.model.sharing import is_called_by_another_model
from qat.model.state import LIVE_STATES, PLAIN_TYPES, ModelState, patched_forward
from qat.pickling import pickled_as
from qat.quantizers.learned_scales import LearnedScales
from qat.torch_compat.dynamo import run_eagerly_after_graph_break
from qat.torch_compat.modules import parameter_table


@pickled_as("Prepared")
class Prepared(ModelState):
    """What `__getstate__` returns is a stored format."""

    def __init__(self, model: nn.Module, config: Config, by_hand: bool = False) -> None:
        super().__init__(model, config, by_hand)
        # While `load_state_dict` runs: takes the load back, if it turns out to be refused.
        self.undo_refused_load: Callable[[], None] | None = None
        run_eagerly_after_graph_break(Prepared.call)

    def call(self, forward: PatchedForward, arguments: Arguments) -> Any:
        if self.forwards.get(forward.path) is not forward:
            self.attach()
        if forward.path:
            is_eager = not torch.compiler.is_compiling()
            if is_eager:
                warn_if_stripped(self.forwards[""])
            if is_eager and is_called_by_another_model(self.model, self.modules.values()):
                return forward.call_original(arguments)
            return calls.dispatch(self, forward, arguments)
        if self.ignores_lengths or self.calibration is not None:  # the library made this call
            with on_copies(forward, arguments) as copies:
                return self._call_model(forward, copies)
        return self._call_model(forward, arguments)

    def _call_model(self, forward: PatchedForward, arguments: Arguments) -> Any:
        if (loss_call := find_loss_call(self, arguments)) is None:
            return calls.dispatch(self, forward, arguments)
        if loss_call.input_name is None:
            return forward.call_original(arguments)
        with_loss = LossForward(forward, arguments, loss_call.input_name)
        return calls.dispatch(self, with_loss, with_loss.prediction)

    def stored(self) -> checkpoint.Stored:
        self.catch_up()
        observer, plans = self.observer, self.plans()
        is_single_path = self.loaded.is_single_path
        if plans:
            is_single_path = not all(plan.foreign_ranges(observer.rows) for plan in plans)
        # Also closed ones, since averaging loops look up the model's entries in an earlier copy's.
        closed = dict.fromkeys(sorted(observer.rows), observer.table.new_zeros(3))
        return checkpoint.Stored(
            observer.as_dict(),
            observer.learned.as_dict() if observer.learned else {},
            observer.is_frozen,
            self.norm_frozen,
            is_single_path,
            checkpoint.describe_config(self.config),
            self.tuned,
            closed | observer.open_windows() if observer.has_data else {},
        )

    def restore(self, stored: checkpoint.Stored, loaded: LoadedRanges) -> None:
        observer, had_plans = self.observer, bool(self.latest)
        self.retune(stored.tuned or {})
        # What an earlier checkpoint left, and no plan uses, must not outlast it.
        leftovers = observer.rows.keys() - stored.ranges.keys()
        for plan in self.plans():
            leftovers -= set(plan.observed_ranges)
        observer.remove(leftovers)
        observer.load(stored.ranges)
        observer.load_windows(stored.windows or {})
        observer.is_frozen, self.norm_frozen = stored.ranges_frozen, stored.norm_frozen
        if learned := observer.learned:
            learned.frozen_values = (
                learned.as_tensor(stored.learned) if observer.is_frozen else None
            )
        self.loaded = loaded
        for history in self.histories():
            history.is_trained = False
        if had_plans:  # compiled code cannot make one
            self.replan()

    def __getstate__(self) -> dict[str, Any]:
        # Plans are left out, since they are made again, and so can change between releases.
        last = self.last_arguments
        leaves = self.forwards[""].leaves(last) if last and self.forwards else []
        is_plain = all(isinstance(x, (Tensor, float, *PLAIN_TYPES)) for _, x in leaves)
        is_plain &= not objects_in(last)  # whose classes a pickle may not find
        # Numbers and not tensors: `multiprocessing` would share memory that is about to be freed.
        entries = checkpoint.encode(self.stored(), self.observer.table.device)
        return {
            "model": self.model,
            "config": config_fields(self.config),
            "by_hand": self.by_hand,
            "state": {key: x.tolist() for key, x in entries.items()},
            "parameters": parameter_table(self.model),
            "last_arguments": tuple(last) if last and is_plain else None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        config = state["config"]
        if not isinstance(config, Config):  # as it is in version 1
            config = Config(**{**config, "rules": [Rule(**rule) for rule in config["rules"]]})
        Prepared.__init__(self, state["model"], config, state["by_hand"])
        as_tensor = functools.partial(torch.as_tensor, dtype=torch.float64, device="cpu")
        stored = checkpoint.decode({key: as_tensor(x) for key, x in state["state"].items()})
        if stored.learned:
            self.observer.learned = LearnedScales(stored.learned, state["parameters"])
        self.restore(stored, LoadedRanges(stored.is_single_path, is_stored=True))
        self.observed.arguments = state["last_arguments"] and Arguments(*state["last_arguments"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Prepared:
        self.catch_up()
        twin = memo[id(self)] = object.__new__(Prepared)
        LIVE_STATES[id(twin)] = twin
        with torch.inference_mode(False), torch.no_grad():
            observed = replace(self.observed, observer=copy.deepcopy(self.observer, memo))
            memo[id(self.observed)] = observed
            own = {**vars(self), "follower": None, "undo_refused_load": None}
            vars(twin).update(copy.deepcopy(own, memo))
            # When a model and its average are copied together, the new pair belong together.
            source = self.follower and memo.get(id(self.follower.source))
            twin.follower = Follower(source or self.observed, self.model)
        return twin


def own_state(module: nn.Module) -> Prepared | None:
    """None for a `qat.nn` module that has since become part of a prepared model."""
    forward = patched_forward(module)
    owner = forward and forward.owner
    return owner if isinstance(owner, Prepared) and owner.model is module else None
