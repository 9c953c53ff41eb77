import numpy as np
import pytest

from distrl.core.episode_stats import MatchResult, RecentEpisodes
from distrl.core.fragment import Fragment, merge


def fragments(rng, envs, draw, length=50):
    """Of one actor. `draw` gives the length of an episode, and those below 1,000 are won."""
    lengths = draw(rng, envs)
    left = lengths.copy()
    while True:
        done, ended = np.zeros((length, envs), bool), []
        for row in done:
            left -= 1
            row[:] = left == 0
            ended.append(lengths[row])
            left[row] = lengths[row] = draw(rng, row.sum())
        ended = np.concatenate(ended)
        arrays = {"terminated": done, "truncated": done, "valid": np.ones_like(done)}
        arrays |= dict.fromkeys(("episode_return", "episode_success"), 1.0 * (ended < 1000))
        yield Fragment(0, arrays | {"episode_length": ended})


def lottery(rng, count):
    return rng.geometric(7e-4, count).clip(max=1000)


def at_once_or_never(rng, count):
    return rng.choice([10, 1000], count)


@pytest.mark.parametrize(("draw", "mean_length"), [(lottery, 719), (at_once_or_never, 505)])
@pytest.mark.parametrize(("actors", "at_a_time"), [(1, 1), (4, 4), (4, 1), (2, 4)])
def test_every_mean_is_near_the_truth_though_all_wins_end_first(draw, mean_length, actors, at_a_time):
    rng, episodes = np.random.default_rng(0), RecentEpisodes()
    streams, means = [fragments(rng, 320 // actors, draw) for _ in range(actors)], []
    for turn in range(0, 60 * actors, at_a_time):
        sources = [one % actors for one in range(turn, turn + at_a_time)]
        means.append(episodes.add(merge([next(streams[source]) for source in sources]), sources))
    returns, lengths, _, _, successes = np.array([mean for mean in means if mean]).T
    assert len(returns) > 5
    np.testing.assert_allclose(returns, 0.5, atol=0.12)
    np.testing.assert_allclose(successes, 0.5, atol=0.12)
    np.testing.assert_allclose(lengths, mean_length, atol=120)


def test_one_environment_gives_its_last_100_episodes_in_whatever_fragments_they_come():
    stream = fragments(np.random.default_rng(0), 1, lambda rng, count: rng.integers(1, 3, count), 200)
    parts = [next(stream) for _ in range(2)]
    recent = RecentEpisodes().add(merge(parts), [3, 3])
    assert recent[1:4] == (pytest.approx(parts[1]["episode_length"][-100:].mean()), 100, True)


def test_a_new_actor_counts_once_its_first_episodes_have_ended_and_a_lost_one_is_forgotten():
    rng, episodes = np.random.default_rng(0), RecentEpisodes()
    old, new = fragments(rng, 100, lambda _, count: np.full(count, 5)), fragments(rng, 100, at_once_or_never)
    for _ in range(20):
        episodes.add(next(old), [0])
    assert episodes.add(merge([next(old), next(new)]), [0, 1]).mean_return == 1
    *_, last = filter(None, (episodes.add(next(new), [1]) for _ in range(30)))
    assert last.mean_return == pytest.approx(0.5, abs=0.15)


# The scores 81 of 263, 0 of 20 and 1 of 29: each end p solves (score - p)^2 = 1.96^2 p (1 - p) / games.
@pytest.mark.parametrize(
    ("counts", "interval"),
    [((81, 0, 182), (0.2553, 0.3662)), ((0, 0, 20), (0, 0.1611)), ((0, 2, 27), (0.0061, 0.1718))],
)
def test_the_interval_is_wilsons_with_half_a_point_for_a_draw(counts, interval):
    assert MatchResult(*counts).interval == pytest.approx(interval, abs=1e-4)
