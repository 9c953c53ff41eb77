import pytest

from distrl.core.returns import MatchResult


# The scores 81 of 263, 0 of 20 and 1 of 29: each end p solves (score - p)^2 = 1.96^2 p (1 - p) / games.
@pytest.mark.parametrize(
    ("tally", "interval"),
    [((81, 0, 182), (0.2553, 0.3662)), ((0, 0, 20), (0, 0.1611)), ((0, 2, 27), (0.0061, 0.1718))],
)
def test_the_interval_is_wilsons_with_half_a_point_for_a_draw(tally, interval):
    assert MatchResult(*tally).interval == pytest.approx(interval, abs=1e-4)
