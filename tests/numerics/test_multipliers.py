import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qat.kernels.integer import Rescaling, Rounding
from qat.numerics.multipliers import EXCESS, alignment, nearest, neighbours
from qat.tflite.agreement.proofs import agree_at_thresholds

RULES = Rounding.TWICE, Rounding.FLOAT64, Rounding.FLOAT32, Rounding.TIES_UP
LIMITS = -128, 127


def as_a_file_holds(wanted, input_scale, output_scale):
    """Each rule's multipliers, from three float32 scales."""
    x, y = np.float32(input_scale), np.float32(output_scale)
    w = (wanted.numpy() * float(y) / float(x)).astype(np.float32)
    return [
        torch.from_numpy(x * w / y if rule.is_float32 else float(x) * w.astype(float) / float(y))
        for rule in RULES
    ]


def every_aligned_multiplier():
    wanted = torch.cat([1 / torch.arange(2, 6000, 2.0), torch.arange(128, 1024) / 255])
    return nearest(wanted.double()).unique()


@pytest.mark.parametrize("zero_point", [-128, 127])
def test_all_rules_agree_at_every_aligned_multiplier(zero_point):
    aligned = every_aligned_multiplier()
    scales = torch.rand(2).tolist()
    reals = [m.double() for m in as_a_file_holds(aligned * (1 + EXCESS), *scales)]
    assert len(aligned) > 2000
    for m, rule in zip(reals, RULES, strict=True):
        assert alignment(m, rule.is_float32).equal(aligned)
    assert agree_at_thresholds(reals, RULES, zero_point, LIMITS)


@given(st.floats(0.002, 3), st.integers(-128, 127), st.booleans())
def test_the_proof_at_the_thresholds_equals_trying_every_sum(wanted, zero_point, is_aligned):
    wanted = torch.tensor([wanted], dtype=torch.float64)
    wanted = nearest(wanted) * (1 + EXCESS) if is_aligned else wanted
    reals = [m.double() for m in as_a_file_holds(wanted, 0.37, 0.011)]
    sums = torch.arange(-int(260 / wanted), int(260 / wanted))[:, None]
    first, *others = (
        Rescaling.make(rule, m, None, zero_point, LIMITS, torch.int8).reference(sums)
        for rule, m in zip(RULES, reals, strict=True)
    )
    agree = all(map(first.equal, others))
    assert agree_at_thresholds(reals, RULES, zero_point, LIMITS) == agree
    assert agree or not is_aligned


@given(st.floats(1 / 4400, 100))
def test_neighbours_lie_on_both_sides(wanted):
    below, above = neighbours(torch.tensor(wanted, dtype=torch.float64))
    assert below * (1 - 1e-15) <= wanted <= above * (1 + 1e-15)
    assert above / below < (3.1 if wanted > 1 / 14 else 1.45)


def test_a_power_of_two_is_not_aligned():
    wanted = 2.0 ** -torch.arange(2, 12, dtype=torch.float64) * (1 + EXCESS)
    assert alignment(wanted, False).isnan().all()
    assert not any(agree_at_thresholds([m[None]] * 4, RULES, 0, LIMITS) for m in wanted)
