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
        observation, reward, terminated, truncated, _ = super().step(action)
        return observation, reward, terminated, truncated, {"is_success": truncated}


class SlowReset(gym.Env):
    """Episodes of 40 steps. The first reset after one takes longer than a learner usually waits."""

    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

    def __init__(self, env_index=0):
        self.steps, self.pause = 0, 2.0 * (env_index == 0)

    def reset(self, *, seed=None, options=None):
        if self.steps == 40:
            time.sleep(self.pause)
            self.pause = 0
        self.steps = 0
        return 0, {}

    def step(self, action):
        time.sleep(0.002)
        self.steps += 1
        return 0, float(self.steps == 40), self.steps == 40, False, {}
