import torch
from hypothesis import given
from hypothesis import strategies as st

from qat.numerics.ramps import MOST_RISE, fit_ramps


@given(st.integers(0, 2**16), st.sampled_from([1, 30, 20_000]), st.sampled_from([0.5, 1.2, 4]))
def test_ramps_add_up_to_the_levels(seed, roughness, tolerance):
    steps = torch.randn(2, 200, generator=torch.Generator().manual_seed(seed)).double()
    levels = (roughness * steps[0] * (steps[1] > 1)).cumsum(0) + torch.arange(200) ** 1.5
    places, total = torch.arange(200).double(), levels[0].round()
    for start, width, rise in fit_ramps(levels, tolerance, 1000):
        assert 0 < abs(rise) <= MOST_RISE
        total = total + rise * ((places - start) / width).clamp(0, 1)
    assert (total - levels).abs().max() <= tolerance + 1e-6


def test_a_line_is_one_ramp_and_noise_is_given_up():
    assert fit_ramps(torch.arange(5000) / 2, 1, 8) == [(0, 4999, 2500)]
    assert fit_ramps(100 * torch.randn(5000), 1, 8) is None
