"""From a trace to a plan."""

from collections.abc import Callable, Mapping

from torch import nn

from qat.config import Config, assign_rules
from qat.graph.masking import settle_masks
from qat.graph.passes.feedback import find_feedback, tie_feedback
from qat.graph.passes.fuse import fuse
from qat.graph.passes.gains import defer_gains
from qat.graph.passes.given_ranges import check_given_ranges, give_ranges, share_headroom
from qat.graph.passes.infinity import check_infinities
from qat.graph.passes.masks import check_masks, keep_masks_unrounded, match_any_mask
from qat.graph.passes.merge import merge_with_counts
from qat.graph.passes.normalization import fold_normalization
from qat.graph.passes.powers import keep_dynamic_range
from qat.graph.passes.precision import (
    assign_precision,
    keep_moves_in_float,
    quantize_between_integers,
)
from qat.graph.passes.prune import prune
from qat.graph.passes.qparams import assign_qparams, observe_after_packing
from qat.graph.passes.refuse import refuse_problems
from qat.graph.passes.share import mark_shared_weights, pin_shared_scales, share_qparams
from qat.graph.passes.sites import index_sites, key_programs
from qat.graph.passes.states import mark_states, type_given_states
from qat.graph.passes.tuned import apply_tuning
from qat.graph.passes.widening import allow_widening
from qat.graph.plan import Context, Plan, Tuned
from qat.graph.trace import Trace

PASSES: tuple[Callable[[Plan, Context], Plan], ...] = (
    prune,
    assign_precision,
    apply_tuning,
    check_masks,
    check_infinities,
    merge_with_counts,
    keep_dynamic_range,
    fuse,
    refuse_problems,
    keep_moves_in_float,
    quantize_between_integers,
    give_ranges,
    type_given_states,
    find_feedback,
    fold_normalization,
    defer_gains,
    assign_qparams,
    observe_after_packing,
    mark_states,
    share_qparams,
    tie_feedback,
    allow_widening,
    check_given_ranges,
    share_headroom,
    pin_shared_scales,
    mark_shared_weights,
    key_programs,
    keep_masks_unrounded,
    index_sites,
    match_any_mask,
)


def make_plan(
    trace: Trace, modules: Mapping[str, nn.Module], config: Config, tuned: Tuned | None = None
) -> Plan:
    trace = settle_masks(trace)
    plan, context = (
        Plan(),
        Context(trace, modules, config, assign_rules(config, modules), tuned or {}),
    )
    for run_pass in PASSES:
        plan = run_pass(plan, context)
    return plan
