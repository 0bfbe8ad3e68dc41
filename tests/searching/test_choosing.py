import itertools
import math

from hypothesis import given
from hypothesis import strategies as st

from qat.searching.choosing import MOST_TRIALS, first_within, frontier


@given(
    st.lists(st.tuples(st.integers(0, 99), st.integers(1, 99)), min_size=1, max_size=7), st.data()
)
def test_the_first_set_that_saves_enough_is_the_cheapest(layers, data):
    costs, savings = ({str(i): layer[k] for i, layer in enumerate(layers)} for k in (0, 1))
    needed = data.draw(st.integers(1, sum(savings.values())))
    subsets = (s for n in range(8) for s in itertools.combinations(costs, n))
    best = min(sum(map(costs.get, s)) for s in subsets if sum(map(savings.get, s)) >= needed)
    chosen = next(point for point in frontier(costs, savings) if point.saving >= needed).members
    assert sum(map(savings.get, chosen)) >= needed
    assert sum(map(costs.get, chosen)) == best


def test_a_long_frontier_is_thinned_evenly_and_keeps_its_ends():
    sizes = {str(i): 2**i for i in range(14)}
    savings = [point.saving for point in frontier(sizes, sizes)]
    assert len(savings) <= 1000
    assert (savings[0], savings[-1]) == (0, 2**14 - 1)
    assert max(b - a for a, b in itertools.pairwise(savings)) < 2**14 / 250


@given(st.lists(st.floats(0, 9) | st.just(math.inf), min_size=1, max_size=200), st.floats(0, 9))
def test_wrong_estimates_cost_few_trials_and_never_the_bound(figures, bound):
    tried = set()
    index = first_within(bound, lambda i: tried.add(i) or figures[i], range(len(figures), 0, -1))
    assert len(tried) <= 5 + MOST_TRIALS
    assert figures[index] <= max(bound, min(figures[i] for i in tried))


@given(st.lists(st.integers(1, 99), min_size=1, max_size=200), st.data())
def test_right_estimates_lead_to_the_very_first(steps, data):
    figures = [*itertools.accumulate(steps)][::-1]
    first = data.draw(st.integers(0, len(figures) - 1))
    assert (
        first_within(figures[first] + 0.5, figures.__getitem__, [f / 3 for f in figures]) == first
    )
