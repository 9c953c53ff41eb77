import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from distrl.core.errors import InputError
from distrl.envs.probe import probe
from distrl.envs.source import EnvSource


def pendulum():
    return gym.make("Pendulum-v1")


def observations():
    return wrappers.NormalizeObservation(pendulum())


def rewards_within_a_clip():
    return wrappers.TransformReward(wrappers.NormalizeReward(pendulum()), lambda one: np.clip(one, -10, 10))


def frozen():
    env = observations()
    env.update_running_mean = False
    return env


class Adapter(gym.Env):
    """Holds a vector of one, and is no wrapper."""

    def __init__(self, around):
        self.inner = wrappers.vector.NormalizeReward(SyncVectorEnv([pendulum])) if around else None
        self.inner = self.inner or SyncVectorEnv([observations])
        self.observation_space = self.inner.single_observation_space
        self.action_space = self.inner.single_action_space


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        ("observations", {}, "NormalizeObservation, which scales observations"),
        ("rewards_within_a_clip", {}, "NormalizeReward, which scales rewards"),
        ("Adapter", {"around": True}, "NormalizeReward"),
        ("Adapter", {"around": False}, "NormalizeObservation"),
    ],
)
def test_a_wrapper_with_running_statistics_is_refused_by_name_wherever_it_sits(make, arguments, message):
    with pytest.raises(InputError, match=message):
        EnvSource(f"{__name__}:{make}", arguments).single()


def test_frozen_statistics_are_a_fixed_function_and_may_stay():
    assert not EnvSource(f"{__name__}:frozen", {}).single().update_running_mean


@pytest.mark.parametrize(
    ("vector", "is_used"),
    [
        (lambda num_envs: SyncVectorEnv([pendulum] * num_envs), True),
        (lambda num_envs: wrappers.vector.NormalizeReward(SyncVectorEnv([pendulum] * num_envs)), False),
        (lambda num_envs: SyncVectorEnv([rewards_within_a_clip] * num_envs), False),
        (lambda num_envs: AsyncVectorEnv([rewards_within_a_clip] * num_envs), False),
    ],
)
def test_a_vector_form_that_normalizes_gives_way_to_the_single_form(vector, is_used, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Swing-v0", pendulum, vector_entry_point=vector)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert probe(EnvSource(spec.id, {})).has_vector_form == is_used
