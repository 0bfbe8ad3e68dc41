"""`Mode`, which says how call sites run, and `FastPath`, which may run some of them sooner."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, nn

from qat.config import Config
from qat.core.op import Call
from qat.execute.lazy import LazyTensors
from qat.execute.observations import Observations
from qat.graph.plan import CallSite, Plan, PlanNode
from qat.intercept.forward import Arguments, Owner
from qat.quantizers.calibration import Calibration
from qat.quantizers.observer import Observer
from qat.tflite.target import Target
from qat.torch_compat.fsdp import whole


class Model(Owner, Protocol):
    """What execution reads of a prepared model."""

    config: Config
    calibration: Calibration | None
    norm_frozen: bool
    rounds_every_output: bool
    ignores_lengths: bool

    @property
    def observer(self) -> Observer: ...
    @property
    def target(self) -> Target: ...
    @property
    def modules(self) -> Mapping[str, nn.Module]: ...


@dataclass(eq=False)
class EvalOnly:
    """What training leaves unseen of a plan; see `model/eval_only.py`."""

    calls: int = 0  # in training
    due: int = 1  # the number of calls after which `ranges` is made again
    last_seen: dict[str, int] = field(default_factory=dict)  # the latest call to see each range
    modules: set[str] = field(default_factory=set)  # those that compute otherwise in training
    ranges: dict[str, Tensor] = field(default_factory=dict)  # as evaluation mode has reached them


@dataclass(eq=False)
class PlanHistory:
    """A plan, with what the calls that followed it have shown."""

    plan: Plan
    is_trained: bool = False
    unreached: set[int] = field(default_factory=set)  # the nodes that training has yet to run
    training_only: set[tuple[Any, ...]] = field(default_factory=set)  # rejected matches
    divergences: set[Any] = field(default_factory=set)  # those that training alone makes
    materialized: set[int] = field(default_factory=set)  # nodes whose inner values were read
    eval_only: EvalOnly = field(default_factory=EvalOnly)
    called_with: Arguments | None = None  # the latest arguments, with meta tensors
    # The modules' bool and str attributes when evaluation took this path, by module path.
    switches: dict[str, dict[str, bool | str]] | None = None
    displaced: "PlanHistory | None" = None  # what the same arguments led to before this plan


class Mode:
    """One call's way of running the plan. Modes are siblings: none is derived from another."""

    is_strict = True  # whether only calls that equal the traced ones count as their sites

    def __init__(self, model: Model, plan: Plan) -> None:
        self.model, self.plan = model, plan
        self.observations = Observations(model.observer)
        self.is_checkpointed = False  # whether a part of the call will be run again

    def run_input(self, node: PlanNode, x: Tensor) -> Tensor:
        """An argument, as the node whose output it stands for would have left it."""
        raise NotImplementedError

    def run_site(self, site: CallSite, call: Call) -> Any:
        """The site's result, never in place."""
        raise NotImplementedError

    def run_other(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An op that is not a site."""
        return function(*args, **kwargs)

    def parameters(self, node: PlanNode, call: Call) -> list[Tensor | None]:
        """The call's own, and then those of the ops that are fused into it."""
        modules = self.model.modules
        fused = [at and whole(getattr(modules[at[0]], at[1])) for at in node.fused_parameters]
        return [*call.parameters, *fused]

    def weight_state(self, node: PlanNode) -> Tensor | None:
        """The state of the node's weight quantizer."""
        observer, learned = self.model.observer, self.model.observer.learned
        if (name := node.noise_name) is not None and name in observer.rows:
            return observer.table[observer.rows[name], 1].clone()
        return None if learned is None else learned.value(node.weights_name)


class FastPath:
    """A short cut through one call. Without it, the mode gives the same results more slowly."""

    def adapt(self, site: CallSite, call: Call) -> Call:
        """The call as later fast paths, and the mode, should see it."""
        return call

    def run(self, site: CallSite, call: Call, lazy: LazyTensors) -> Any:
        """The site's result, or None to leave it to the others."""
        return None

    def before_other(self, function: Any, args: tuple[Any, ...], kwargs: Any) -> tuple[Any, ...]:
        """The arguments for an op that is not a site."""
        return args

    def finish(self, result: Any) -> Any:
        """The result of `forward`, as the caller should get it."""
        return result

    def close(self) -> None:
        """Called when the call ends, even by an error."""
