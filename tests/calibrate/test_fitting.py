"""What is left out of a fit, and what is kept in it."""

from hypothesis import given
from hypothesis import strategies as st

from tilefwk.tuning.calibrate.fitting import Observation, held_out_times_us, thinned

LABELS = st.lists(st.sampled_from("abcdefgh"), min_size=1, max_size=30)


class Spy(Observation):
    def simulated_us(self, constants):
        return float(self.unit in constants)


@given(LABELS)
def test_no_row_is_predicted_by_a_fit_that_saw_its_unit(units):
    rows = [Spy(None, (), 1.0, "", unit) for unit in units]
    assert held_out_times_us(rows, lambda seen: {row.unit: 1.0 for row in seen}) == [0] * len(rows)


@given(LABELS, st.integers(1, 5))
def test_thinning_caps_each_group_and_cuts_no_sweep(groups, most):
    rows = [Observation(None, (), 1.0, name, "", sweep="s" * (name == "a")) for name in groups]
    kept = [row.group for row in thinned(rows, most)]
    for name in groups:
        assert kept.count(name) == min(groups.count(name), len(rows) if name == "a" else most)
