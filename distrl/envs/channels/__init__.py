"""Feedback over a unifilar finite-state channel as a control problem (Aharoni, Sabag and Permuter 2020).

Importing this registers `Channel-v0`.
"""

import gymnasium

gymnasium.register(
    "Channel-v0",
    entry_point="distrl.envs.channels.env:ChannelEnv",
    vector_entry_point="distrl.envs.channels.env:ChannelVectorEnv",
    max_episode_steps=100,
)
