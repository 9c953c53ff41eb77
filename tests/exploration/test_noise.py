import numpy as np
import pytest

from distrl.exploration.noise import NoiseSettings, ornstein_uhlenbeck


def paths(settings, sigma, steps):
    rng, values = np.random.default_rng(0), [np.full(50_000, settings.initial_value)]
    for _ in range(steps):
        values.append(ornstein_uhlenbeck(values[-1], settings, sigma, rng))
    return np.array(values)


@pytest.mark.parametrize(("theta", "dt"), [(0.15, 1.0), (2.0, 0.05), (3.0, 1.0)])
def test_the_process_settles_at_its_closed_form_variance_and_autocorrelation(theta, dt):
    settled = paths(NoiseSettings(theta=theta, dt=dt, mean=0.4, start=-3), 0.3, 110)[100:]
    assert settled.mean() == pytest.approx(0.4, abs=0.01)
    assert settled.var() == pytest.approx(0.3**2 / (2 * theta), rel=0.02)
    for lag in (1, 3, 10):
        assert np.corrcoef(settled[0], settled[lag])[0, 1] == pytest.approx(
            np.exp(-theta * dt * lag), abs=0.015
        )


def test_it_leaves_its_start_for_its_mean_at_the_rate_theta():
    found = paths(NoiseSettings(theta=0.5, dt=0.2, mean=1, start=3), 0.0, 10)[:, 0]
    np.testing.assert_allclose(found, 1 + 2 * np.exp(-0.1 * np.arange(11)))


def test_without_theta_it_is_brownian_motion():
    assert paths(NoiseSettings(theta=0, dt=0.5), 0.2, 8)[-1].var() == pytest.approx(0.2**2 * 4, rel=0.02)
