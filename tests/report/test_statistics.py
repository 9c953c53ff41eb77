import numpy as np
import pytest

from distrl.report.statistics import Curve, critical_t, downsample, estimate, mean_band


def curve(x, y):
    return Curve(np.array(x, float), np.array(y, float))


@pytest.mark.parametrize(
    ("degrees", "tabled"),
    [(1, 12.706), (2, 4.303), (3, 3.182), (4, 2.776), (9, 2.262), (30, 2.042), (100, 1.984), (999, 1.962)],
)
def test_critical_values_are_those_of_the_printed_table(degrees, tabled):
    assert critical_t(degrees) == pytest.approx(tabled, abs=5e-4)


def test_the_interval_of_students_sleep_data_is_the_published_one():
    mean, margin, runs = estimate([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4])
    assert (mean - margin, mean + margin, runs) == pytest.approx((0.7001142, 2.4598858, 10))


def test_one_run_has_no_interval():
    assert estimate([3.0]) == (3.0, None, 1)
    assert mean_band([curve([0, 1], [0, 1])], 10) is None


def test_a_band_interpolates_and_covers_only_what_all_runs_reach():
    x, mean, margin = mean_band([curve([0, 10], [0, 10]), curve([2, 6, 20], [4, 8, 22])], 100)
    assert (x.tolist(), mean.tolist()) == ([2, 6, 10], [3, 7, 11])
    assert margin == pytest.approx([12.706] * 3, abs=5e-4)  # two runs that are 2 apart have an error of 1
    assert mean_band([curve([0, 1], [0, 1]), curve([2, 3], [0, 1])], 100) is None


@pytest.mark.parametrize("size", [51, 52, 99, 1000])
def test_downsampling_keeps_the_ends_and_a_straight_line(size):
    x, y = downsample(curve(range(size), range(0, 3 * size, 3)), 50)
    assert (len(set(x)), x[0], x[-1]) == (50, 0, size - 1)
    assert y == pytest.approx(3 * x)
