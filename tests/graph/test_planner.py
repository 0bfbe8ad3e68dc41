"""What holds for the plan of any model."""

import dataclasses
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qat
from qat.core.op import ScaleRule
from qat.graph.masking import settle_masks
from qat.graph.plan import Context, Plan
from qat.graph.planner import PASSES
from qat.intercept.forward import Arguments
from qat.model.install import prepared_state
from tests.helpers import images, small_cnn
from tests.test_random_models import RandomModel


def planned(model, x, config=None):
    return prepared_state(qat.prepare(model, config=config)).make_plan(Arguments((x,), {}))


def test_a_plan_is_frozen_and_has_shapes():
    plan = planned(small_cnn(), images(2))
    assert [node.shape for node in plan.nodes] == [(2, 3, 8, 8), (2, 8, 8, 8), (2, 8, 4, 4), (2, 5)]
    assert [each.op.name for each in plan.nodes[1].traced] == ["conv2d", "batch_norm", "clamp"]
    for frozen, field in (plan, "nodes"), (plan.nodes[0], "name"), (plan.sites[0], "first"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(frozen, field, None)
    assert plan == planned(small_cnn(), images(5))


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.sampled_from(["int8", "int16"]))
def test_every_pass_keeps_the_graph_whole_and_the_last_leaves_it_consistent(seed, activations):
    x = torch.randn(4, 2, 6, 6)
    model = RandomModel(random.Random(seed), x)
    rules = {"layers.0": qat.Rule("layers.0", activations="int16")}
    state, plan = prepared_state(qat.prepare(model)), Plan()
    trace = settle_masks(state.trace(Arguments((x,), {})))
    context = Context(trace, state.modules, qat.Config(activations), rules, {})
    live = PASSES[0](plan, context)
    for run_pass in PASSES:
        plan = run_pass(plan, context)
        assert [node.index for node in plan.nodes] == list(range(len(plan.nodes)))
        assert plan.traced == live.traced
        assert [plan.nodes[i].traced[-1] for i in plan.ends] == [*context.trace.outputs.values()]
        assert {n for node in plan.nodes for n in node.range_names} == {
            node.range_names[0] for node in live.nodes
        }

    assert not plan.foreign_ranges(plan.observed_ranges)
    for node in plan.nodes:
        assert (node.fixed is None) == bool(node.ranges)
        assert set(node.ranges) <= set(plan.required_ranges)
        for position, source in enumerate(plan.nodes[i] for i in node.inputs):
            wanted = node.op.operand_bits(node.spec, position)
            assert wanted in (None, source.bits) or not node.traced
            if node.op.rule is ScaleRule.SAME and source.kind == node.kind:
                is_tied = node.tie and {source.ranges, node.ranges} <= set(node.tie.groups)
                assert source.ranges == node.ranges or (is_tied and node.spec.may_widen)
                assert set(source.ranges) <= set(node.ranges)
