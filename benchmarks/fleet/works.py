"""What is moved, and between how many."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from distrl.agent.resolution import Request
from distrl.config.schema import Config
from distrl.config.sources import from_command_line
from distrl.core.spaces import Spaces

MIB = 1 << 20


class Work(NamedTuple):
    name: str
    connections: int
    batch: int  # in fragments
    max_lag: int = 1
    fragment_bytes: int = MIB
    parameter_bytes: int = 0  # sent anew for each batch
    is_local: bool = True  # the actors come as those of `train` do, and else over TCP
    has_keys: bool = False
    is_merged: bool = False  # each batch is also made one array, and handed to the training thread

    @property
    def title(self) -> str:
        size = self.parameter_bytes or self.fragment_bytes
        shown = f"{size // MIB} MiB" if size >= MIB else f"{size >> 10} KiB"
        kind = f"Broadcast, {shown}" if self.parameter_bytes else f"Ingest, {shown}"
        return kind + ", TCP" * (not self.is_local) + ", keys" * self.has_keys + ", merged" * self.is_merged

    def resolve(self) -> tuple[Config, Spaces]:
        """A PPO run whose float32 observations alone make `fragment_bytes`."""
        size = self.fragment_bytes // (32 * 8 * 4)
        keys = [
            *(f"env={__name__}:Wide", f"env_args.size={size}"),
            *(f"actors={self.batch}", "envs_per_actor=8", "ppo.rollout_length=31"),
            *(f"ppo.batch_size={self.batch * 8 * 31}", f"ppo.max_lag={self.max_lag}"),
        ]
        request = Request(from_command_line(keys))
        return request.new_run, request.spaces


_BROADCAST: dict[str, Any] = {"max_lag": 0, "fragment_bytes": 1024, "parameter_bytes": 10 * MIB}
WORKS = [
    Work("ingest", 4, 4),
    Work("ingest", 256, 4),
    Work("ingest", 256, 256),
    Work("ingest", 16, 16),
    Work("tcp", 4, 4, is_local=False),
    Work("tcp", 256, 256, is_local=False),
    Work("tcp", 1024, 4, is_local=False),
    Work("broadcast", 4, 4, **_BROADCAST),
    Work("broadcast", 256, 4, **_BROADCAST),
    Work("broadcast", 256, 256, **_BROADCAST),
    Work("small", 4, 4, fragment_bytes=4096),
    Work("small", 256, 256, fragment_bytes=4096),
    Work("keys", 4, 4, is_local=False, has_keys=True),
    Work("keys", 256, 256, is_local=False, has_keys=True),
    Work("keys", 4, 4, is_local=False, has_keys=True, **_BROADCAST),
    Work("merged", 4, 4, is_merged=True),
    Work("merged", 256, 256, is_merged=True),
]


class Wide(gym.Env[Any, Any]):
    """It gives the run its shapes. The light actors never step it."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, size: int) -> None:
        self.observation_space = gym.spaces.Box(0, 255, (size,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> Any:
        return self.observation_space.sample(), 0.0, False, False, {}
