"""`distrl.read_episodes`, against what the environments wrote down."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from naive_reading import ENVS, lives_by_slot
from recordings import assert_alike, record_evaluation, record_training, row

from distrl import InputError
from distrl.agent import recorder
from distrl.datasets.frames import Frame, find_frames
from distrl.datasets.recording import read_recording
from distrl.datasets.streaming import read_episodes

FIXTURES = Path(__file__).parents[1] / "fixtures"
WANDERER = ("env=random_envs:Wanderer", "envs_per_actor=2", "ppo.rollout_length=4")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("env", ENVS)
def test_each_episode_is_what_its_environment_saw_and_gave(env, seed, monkeypatch):
    monkeypatch.setattr(recorder, "CHUNK_BYTES", [1, 2000, recorder.CHUNK_BYTES][seed])
    arguments = {"layout": 3 * ENVS.index(env) + seed, "longest": 9, "continuous": seed == 1}
    keys = f"env=random_envs:{env}", f"env_args={json.dumps(arguments)}", "rewards.bonus=1"
    record_training(*WANDERER, *keys, fragments=6)
    lives = {life.rewards[0]: life for own in lives_by_slot(env, 2) for life in own if life.rewards}
    for episode in read_episodes("logs", None):
        life = lives.pop(episode.rewards[0])
        assert episode.rewards.tolist() == life.rewards
        assert (episode.terminated, episode.truncated) == (
            life.is_terminated,
            life.is_over != life.is_terminated,
        )
        assert episode.signals["bonus"].tolist() == [info["bonus"] for info in life.infos[1:]]
        for step, action in enumerate(life.actions):
            assert_alike(row(episode.observations, step), life.observations[step])
            assert_alike(row(episode.actions, step), action)
            np.testing.assert_equal(
                None if episode.action_masks is None else episode.action_masks[step],
                life.infos[step].get("action_mask"),
            )
        if life.is_over:
            assert_alike(episode.final_observation, life.observations[-1])
        else:
            assert episode.final_observation is None
    assert not lives


@pytest.mark.parametrize(("version", "seeds"), [(1, [0, 1, 2]), (2, [7, 8, 9])])
def test_the_episodes_of_each_format_repeat_in_the_environment(version, seeds):
    episodes, env = (
        list(read_episodes(FIXTURES / f"episodes-format-{version}.distrl", None)),
        gym.make("Pendulum-v1"),
    )
    assert [(len(one), one.truncated) for one in episodes] == [(10, version == 1)] * 3
    for episode, seed in zip(episodes, seeds, strict=True):
        seen = [env.reset(seed=seed)[0], *(env.step(action)[0] for action in episode.actions)]
        assert_alike(episode.observations, seen[:-1], 1e-5)
        if episode.truncated:
            assert_alike(episode.final_observation, seen[-1], 1e-5)


def test_a_log_probability_is_the_density_of_the_action_before_it_was_clipped():
    record_evaluation("env=Pendulum-v1", "ppo.initial_std=1", "network.initializer=orthogonal", episodes=1)
    (episode,) = read_episodes("logs", None)
    drawn = episode.unclipped_actions[:, 0]
    assert np.abs(drawn).max() > 2 and episode.actions[:, 0].tolist() == drawn.clip(-2, 2).tolist()
    # An untrained policy's mean is near 0, and its deviation of 1 spans half of the range.
    np.testing.assert_allclose(episode.log_probs, -(drawn**2) / 8 - np.log(2 * np.sqrt(2 * np.pi)), atol=0.1)


def test_the_first_episode_comes_before_the_rest_of_the_file_is_read(monkeypatch):
    record_training(*WANDERER, fragments=20)
    read, whole = [], Frame.read
    monkeypatch.setattr(Frame, "read", lambda frame, file: read.append(frame) or whole(frame, file))
    episodes = read_episodes("logs", None)
    next(episodes)
    assert len(read) <= 3 and list(episodes) and len(read) == 21


@pytest.mark.parametrize("damaged", range(1, 7))
def test_damage_costs_the_same_steps_as_it_costs_an_estimate(damaged):
    record_training(*WANDERER, "env_args.longest=14", fragments=6)
    with open("logs", "r+b") as file:
        file.seek(list(find_frames(file))[damaged].start)
        file.write(b"damage")
    whole = read_recording(Path("logs"), lambda share: None)
    expected = sorted(one.tolist() for one in np.split(whole.reward, whole.starts[1:]))
    assert sorted(one.rewards.tolist() for one in read_episodes("logs", None)) == expected


def test_a_table_gives_flat_rows_and_says_how_each_episode_ends():
    Path("logs.csv").write_text(
        "episode_id,obs_0,obs_1,action,r,terminated,truncated,action_prob\n"
        "a,1,2,0,0.5,0,0,0.25\nb,5,6,1,7,0,1,0.5\na,3,4,1,1.5,1,0,1\nc,8,9,0,2,0,0,0.5\n"
    )
    first, *others = read_episodes("logs.csv", {"reward": "r"})
    assert (first.observations.tolist(), first.actions.tolist()) == ([[1, 2], [3, 4]], [[0], [1]])
    assert (first.rewards.tolist(), np.exp(first.log_probs).tolist()) == ([0.5, 1.5], [0.25, 1])
    assert [(one.terminated, one.truncated) for one in (first, *others)] == [(1, 0), (0, 1), (0, 0)]


@pytest.mark.parametrize(
    ("dataset", "columns", "message"),
    [
        ("nowhere", None, "not a file or a local dataset"),
        (3, None, "should be a path"),
        (FIXTURES / "episodes-format-2.distrl", {"reward": "r"}, "columns are known"),
        (FIXTURES / "episodes-format-2.distrl", "r", "should be a dict"),
    ],
)
def test_a_wrong_argument_is_refused_before_the_first_episode_is_asked_for(dataset, columns, message):
    with pytest.raises(InputError, match=message):
        read_episodes(dataset, columns)
