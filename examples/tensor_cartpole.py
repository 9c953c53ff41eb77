"""Thousands of cart-poles as one simulator in torch, on any device. tensor_cartpole.yaml trains on it.

The dynamics are those of Gymnasium's CartPole-v1, but the force is continuous.
"""

import math
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch

GRAVITY, CART_MASS, POLE_MASS, HALF_LENGTH, MAX_FORCE, SECONDS = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
MAX_POSITION, MAX_ANGLE = 2.4, math.radians(12)


class TensorCartPole(gym.vector.VectorEnv):
    # A step only changes tensors in place and never reads their values, so it can be captured in a graph.
    metadata: ClassVar = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP, "capturable": True}

    def __init__(self, num_envs=4096, device="cpu", max_episode_length=500):
        self.num_envs, self.max_episode_length = num_envs, max_episode_length
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))
        self.single_action_space = gym.spaces.Box(-1, 1, (1,))
        self.state = torch.zeros(num_envs, 4, device=device)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.int64, device=device)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            torch.manual_seed(seed)
        self.state.copy_(self.first_state())
        self.episode_length_buf.zero_()
        return self.state, {}

    def step(self, actions):
        position, speed, angle, spin = self.state.unbind(1)
        cos, sin, mass = angle.cos(), angle.sin(), CART_MASS + POLE_MASS
        push = (MAX_FORCE * actions[:, 0].clamp(-1, 1) + POLE_MASS * HALF_LENGTH * spin**2 * sin) / mass
        turning = (GRAVITY * sin - cos * push) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / mass))
        acceleration = push - POLE_MASS * HALF_LENGTH * turning * cos / mass
        reached = self.state + SECONDS * torch.stack([speed, acceleration, spin, turning], 1)

        self.episode_length_buf += 1
        terminated = (reached[:, 0].abs() > MAX_POSITION) | (reached[:, 2].abs() > MAX_ANGLE)
        truncated = self.episode_length_buf >= self.max_episode_length
        done = terminated | truncated
        self.episode_length_buf.masked_fill_(done, 0)
        self.state.copy_(torch.where(done[:, None], self.first_state(), reached))
        return self.state, torch.ones_like(position), terminated, truncated, {"final_obs": reached}

    def first_state(self):
        return 0.1 * torch.rand_like(self.state) - 0.05
