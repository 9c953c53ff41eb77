import numpy as np
import pytest

from distrl.core.moments import Moments, RobustMoments


@pytest.mark.parametrize("seed", range(10))
def test_any_cut_into_batches_gives_the_moments_of_the_whole(seed):
    rng = np.random.default_rng(seed)
    samples = rng.normal(1e4, 0.1, (200, 3)).astype(np.float32)
    moments = Moments((3,))
    for batch in np.split(samples, np.sort(rng.integers(0, 200, 12))):
        moments.add(batch)
    np.testing.assert_allclose(moments.mean, samples.mean(0, np.float64), rtol=1e-12)
    np.testing.assert_allclose(moments.variance, samples.var(0, np.float64), rtol=1e-8)


def robust(samples, batch):
    moments = RobustMoments(samples.shape[1:])
    for start in range(0, len(samples), batch):
        moments.add(samples[start : start + batch])
    return moments


@pytest.mark.parametrize("batch", [32, 2048])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
@pytest.mark.parametrize("outliers", [slice(0, 1), slice(9000, 9001), slice(9000, 9050)])
def test_outliers_hardly_move_robust_moments_at_any_scale(batch, scale, outliers):
    samples = np.random.default_rng(0).normal(3, 1, (40_000, 2))
    samples[outliers] = 9999
    moments = robust(samples * scale, batch)
    np.testing.assert_allclose(moments.mean, 3 * scale, rtol=0.02)
    np.testing.assert_allclose(moments.std, scale, rtol=0.1)


@pytest.mark.parametrize("batch", [32, 2048])
def test_robust_moments_follow_features_that_shift_or_wake_or_are_sparse(batch):
    rng = np.random.default_rng(0)
    samples, is_late = rng.normal(size=(40_000, 4)), np.arange(40_000) > 10_000
    samples[:, 0] += 1e6 * is_late
    samples[:, 1] *= np.where(is_late, 1e6, 1)
    samples[:, 2] *= is_late
    samples[:, 3] *= rng.random(40_000) < 0.02
    shares = robust(samples, batch).std / samples.std(0)
    assert shares[:3] == pytest.approx(1, rel=0.01)
    assert 0.5 < shares[3] <= 1  # its largest values lie over 10 deviations out
