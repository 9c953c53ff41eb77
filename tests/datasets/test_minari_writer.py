"""Converted recordings, as Minari itself loads them, against the real environment."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from naive_reading import lives_by_slot
from random_envs import Wanderer
from recordings import assert_alike, record_evaluation, record_training, row

from distrl import InputError
from distrl.datasets.minari_writer import write_minari
from distrl.datasets.opening import open_dataset
from distrl.datasets.streaming import read_episodes

minari = pytest.importorskip("minari")

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROOT = Path("datasets")


class MaskInside(gym.ObservationWrapper):
    def __init__(self, key="position"):
        super().__init__(gym.make("Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3", max_episode_steps=6))
        self.key = key
        self.observation_space = gym.spaces.Dict(
            {key: self.env.observation_space, "action_mask": gym.spaces.MultiBinary(6)}
        )

    def observation(self, state):
        return {self.key: state, "action_mask": self.unwrapped.action_mask(state)}


@pytest.fixture(autouse=True)
def own_datasets(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(ROOT))
    monkeypatch.setitem(
        gym.registry, "MaskInside-v0", gym.envs.registration.EnvSpec("MaskInside-v0", MaskInside)
    )


def converted(skip_unfinished=False):
    write_minari("logs", "mine/logs-v0", skip_unfinished)
    return minari.load_dataset("mine/logs-v0")


def assert_repeats_in(env, dataset, tolerance=1e-6):
    seeds = [one["seed"] for one in dataset.storage.get_episode_metadata(range(len(dataset)))]
    assert sorted(seeds) == [5, 6, 7]
    for episode, seed in zip(dataset, seeds, strict=True):
        observation, info = env.reset(seed=seed)
        for step in range(len(episode) + 1):
            assert_alike(row(episode.observations, step), observation, tolerance)
            assert row(episode.observations, step) in dataset.observation_space
            if step < len(episode):
                if "action_mask" in info:
                    np.testing.assert_equal(episode.infos["action_mask"][step], info["action_mask"])
                action = row(episode.actions, step)
                assert action in dataset.action_space
                observation, reward, *flags, info = env.step(action)
                assert reward == pytest.approx(episode.rewards[step], abs=10 * tolerance)
                assert flags == [episode.terminations[step], episode.truncations[step]]


@pytest.mark.parametrize(
    "keys",
    [["env=CartPole-v1"], ["env=Pendulum-v1", "env_args={g: 3, max_episode_steps: 15}", "ppo.initial_std=1"]],
)
def test_the_actions_repeat_the_episodes_in_the_environment_that_minari_recovers(keys):
    record_evaluation(*keys)
    dataset = converted()
    assert_repeats_in(env := dataset.recover_environment(), dataset, 1e-5)
    assert dataset.action_space == env.action_space
    assert list(minari.list_local_datasets()) == ["mine/logs-v0"]


@pytest.mark.parametrize("layout", range(6))
def test_nested_spaces_masks_and_images_repeat_exactly(layout):
    arguments = {"layout": layout, "camera": [36, 36, 3]}  # large enough for Minari to use JPEG
    record_evaluation(
        "env=random_envs:Wanderer", f"env_args={json.dumps(arguments)}", "network.encoder_width=8"
    )
    dataset = converted()
    assert dataset.env_spec is None
    assert_repeats_in(Wanderer(**arguments), dataset)


def test_a_mask_in_the_observation_stays_there_and_allows_all_after_the_last_step():
    record_evaluation("env=MaskInside-v0")
    env = MaskInside()
    for episode in (dataset := converted()):
        masks = [env.unwrapped.action_mask(state) for state in episode.observations["position"][:-1]]
        np.testing.assert_equal(episode.observations["action_mask"], [*masks, np.ones(6)])
        assert row(episode.observations, 0) in dataset.observation_space


@pytest.mark.parametrize("skip_unfinished", [False, True])
def test_each_agents_episode_is_one_and_an_unfinished_one_ends_at_its_last_known_observation(skip_unfinished):
    record_training(
        "env=random_envs:Crowd", "env_args.longest=12", "envs_per_actor=3", "ppo.rollout_length=5"
    )
    lives = [life for own in lives_by_slot("Crowd", 3) for life in own]
    unfinished = [life for life in lives if not life.is_over and len(life.rewards) > 1]
    kept = [life for life in lives if life.is_over] + ([] if skip_unfinished else unfinished)
    left = {life.rewards[0]: life for life in kept}
    for episode in converted(skip_unfinished):
        life = left.pop(episode.rewards[0])
        assert episode.rewards.tolist() == life.rewards[: None if life.is_over else -1]
        assert_alike(row(episode.observations, -1), life.observations[len(episode)])
        assert (episode.terminations[-1], episode.truncations[-1]) == (
            life.is_terminated,
            not life.is_terminated,
        )
    assert unfinished and not left


def test_an_estimate_reads_the_same_samples_and_probabilities_from_both():
    record_evaluation("env=Pendulum-v1", "env_args.max_episode_steps=30", "ppo.initial_std=1")
    converted()
    recording, dataset = (
        open_dataset(name, {}, False, lambda share: None) for name in ("logs", "mine/logs-v0")
    )
    assert np.abs(recording.action).max() > 2
    for name in ("obs", "action", "log_prob", "reward", "lengths", "is_cut"):
        assert_alike(getattr(dataset, name), getattr(recording, name))
    for one, other in zip(read_episodes("logs", None), read_episodes("mine/logs-v0", None), strict=True):
        assert_alike((other.observations, other.actions), (one.observations, one.actions))


def test_the_command_converts_format_1_and_never_overwrites(commands):
    arguments = "to-minari", FIXTURES / "episodes-format-1.distrl", "old-v1"
    assert "3 episodes, 30 steps" in commands.run(*arguments).out
    before = {path: path.read_bytes() for path in ROOT.rglob("*.*")}
    with pytest.raises(InputError, match="already exists"):
        write_minari(str(FIXTURES / "episodes-format-2.distrl"), "old-v1", False)
    assert {path: path.read_bytes() for path in ROOT.rglob("*.*")} == before
    assert minari.load_dataset("old-v1").total_steps == 30


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_conversion_that_is_stopped_halfway_leaves_nothing(error, monkeypatch):
    from minari.dataset._storages.hdf5_storage import HDF5Storage

    def fail_at_the_end(storage, episodes, write=HDF5Storage.update_episodes):
        write(storage, episodes)
        raise error

    monkeypatch.setattr(HDF5Storage, "update_episodes", fail_at_the_end)
    with pytest.raises(InputError if isinstance(error, OSError) else KeyboardInterrupt):
        write_minari(str(FIXTURES / "episodes-format-1.distrl"), "mine/old-v0", False)
    assert not list(ROOT.iterdir())


@pytest.mark.parametrize(
    ("name", "dataset_id", "message"),
    [
        ("config-2.yaml", "logs-v0", "not a recording"),
        ("episodes-format-2.distrl", "logs-v0", "no episode that has ended"),
        *(
            ("episodes-format-1.distrl", one, "not a Minari id")
            for one in ("logs", "../logs-v0", "a//b/c-v0", "")
        ),
    ],
)
def test_what_cannot_be_converted_is_refused_and_leaves_nothing(name, dataset_id, message):
    with pytest.raises(InputError, match=message):
        write_minari(str(FIXTURES / name), dataset_id, True)
    assert not list(Path().glob("*/*"))


def test_a_key_that_hdf5_would_split_is_refused():
    record_evaluation("env=MaskInside-v0", "env_args.key=a/b")
    with pytest.raises(InputError, match="cannot hold the key 'a/b'"):
        converted()
