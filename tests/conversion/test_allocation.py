from itertools import product

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from q7x2.conversion.formats import Price, allocate

OPTIONS = st.dictionaries(
    st.text("abc", max_size=1),
    st.builds(Price, st.integers(1, 99), st.integers(0, 99)),
    min_size=1,
)


@settings(derandomize=True, deadline=None)
@given(st.lists(OPTIONS, min_size=1, max_size=4), st.integers(0, 200))
def test_allocation_finds_what_trying_everything_finds(tensors, spare):
    budget = spare + sum(min(o.size for o in own.values()) for own in tensors)
    chosen = [tensors[i][format] for i, format in allocate(dict(enumerate(tensors)), spare).items()]
    mixes = [
        m for m in product(*(own.values() for own in tensors)) if sum(o.size for o in m) <= budget
    ]
    assert sum(o.size for o in chosen) <= budget
    assert sum(o.cost for o in chosen) == min(sum(o.cost for o in mix) for mix in mixes)


def test_a_large_budget_is_never_exceeded():
    sizes = np.random.default_rng(0).integers(10**6, 10**8, 300)
    options = {
        i: {"small": Price(int(n), 1.0), "large": Price(2 * int(n), 0.0)}
        for i, n in enumerate(sizes)
    }
    extra = sum(sizes[i] for i, format in allocate(options, 10**9).items() if format == "large")
    assert 0.97e9 < extra <= 1e9
