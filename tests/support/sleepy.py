"""A run that is held back by its environment, and costs next to no processor time."""

import time

import gymnasium as gym

SLEEPY_RUN = (
    *("env=sleepy:Sleepy", "actors=2", "envs_per_actor=1", "compile=eager", "learner_threads=1"),
    *("ppo.rollout_length=16", "ppo.batch_size=32", "ppo.minibatch_size=32", "ppo.epochs=1"),
)


class Sleepy(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        time.sleep(0.02)
        return super().step(action)
