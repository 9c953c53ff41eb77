"""AlphaZero (Silver et al. 2018), for two-player games and for any environment that can be restored."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from distrl.algorithms.alphazero.acting import AlphaZeroActing
from distrl.algorithms.alphazero.planner import search_columns
from distrl.algorithms.alphazero.settings import AlphaZeroSettings
from distrl.algorithms.base import BaseAlgorithm
from distrl.core.errors import InputError
from distrl.core.interfaces import Demand, Hardware, LearningProtocol, Task
from distrl.core.model_inputs import InputBuilderProtocol
from distrl.core.search import JointActions
from distrl.core.settings import Settings, first_changed
from distrl.core.spaces import ActionLayout, Spaces
from distrl.core.specs import Arrays, Columns
from distrl.mcts.tree import MAX_TREE_BYTES, tree_bytes
from distrl.networks.settings import NetworkSettings
from distrl.networks.shapes import critic_size
from distrl.replay.rate_limiter import require_replay_size

if TYPE_CHECKING:
    from torch import nn

_DEFAULT_ENVS = 32
_REPLAY_BYTES = 1 << 30  # the default replay stays below this
_SMALL_GAME = 128  # observed values and actions; its trees stay in the processor's cache
_MAX_ACTIONS = 65536
_KEYS_BY_SEARCH = {
    "puct": ("puct_weight", "dirichlet_alpha", "dirichlet_share", "temperature", "temperature_moves"),
    "gumbel": ("gumbel_actions", "gumbel_scale"),
}


class AlphaZero(BaseAlgorithm):
    section = "alphazero"
    settings_type: ClassVar[type[Settings]] = AlphaZeroSettings
    searches = True
    metrics: ClassVar[Mapping[str, str]] = {
        "total_loss": "The policy loss plus the weighted value loss.",
        "policy_loss": "Cross-entropy from the search's policy to the network's, in nats.",
        "value_loss": "The value's mean squared error: in [-1, 1] for games and ranks, else in deviations.",
        "auxiliary_loss": "The loss that the user's encoder adds.",
        "entropy": "Entropy of the network's policy, in nats.",
        "gradient_norm": "Norm of the gradient before clipping.",
        "temperature": "PUCT's current temperature.",
        "ranked_threshold": "The return that an episode must exceed to count as a win.",
        "replay_size": "Observations in the replay.",
        "replay_fill": "Share of the replay that is in use.",
        "learning_rate": "Current learning rate.",
        "native_step": "1 when the gradient step runs as native code or as a CUDA graph.",
    }

    def __init__(self, settings: AlphaZeroSettings, task: Task) -> None:
        _require_supported(settings, task)
        super().__init__(settings, task)

    @staticmethod
    def defaults(spaces: Spaces, has_images: bool) -> dict[str, Any]:
        """A game's observation holds its mask, so its size counts the actions too."""
        observed = sum(column.size for column in spaces.columns().values())
        row_bytes = 4 * (observed + min(JointActions(spaces.layout).count, _MAX_ACTIONS))
        replay_size = max(min(_REPLAY_BYTES // row_bytes // 1000 * 1000, 100_000), 5000)
        if not spaces.is_game:
            network = {"shared": False} if has_images else {"hidden": [128, 128], "activation": "relu"}
            own = {"replay_size": replay_size}
            return {"gamma": 1.0, "steps": 200_000, "network": network, "alphazero": own}
        return {
            "gamma": 1.0,
            "normalize_observations": not (spaces.symmetries or has_images),
            "envs_per_actor": 256 if observed <= _SMALL_GAME else 64,
            "network": {"hidden": [] if has_images else [256, 256], "activation": "relu", "shared": True},
            "eval_every": 50_000,
            "eval_episodes": 20,
            "eval_opponent": "random",
            "alphazero": {"replay_size": replay_size, "updates_per_step": 1 / 32},
        }

    @staticmethod
    def columns(settings: AlphaZeroSettings, actions: ActionLayout, network: NetworkSettings) -> Columns:
        return {"action": actions.column} | search_columns(JointActions(actions).count)

    @staticmethod
    def total_envs(settings: AlphaZeroSettings) -> int:
        return _DEFAULT_ENVS

    def demand(self) -> Demand:
        return Demand(self._settings.rollout_length, fragments=1, max_lag=None)

    def acting(self, rng: np.random.Generator, place: float = 0.0) -> AlphaZeroActing:
        return AlphaZeroActing(self._settings, self._task, rng)

    def exported(self, weights: Arrays) -> "nn.Module":
        from distrl.algorithms.alphazero.network import ExportedAlphaZero

        return ExportedAlphaZero(self._task, weights)

    def module(self, weights: Arrays, critic: Arrays) -> "nn.Module":
        from distrl.algorithms.alphazero.module import AlphaZeroModule

        return AlphaZeroModule(self._settings, self._task, weights)

    def learning(self, seed: int, sight: InputBuilderProtocol, hardware: Hardware) -> LearningProtocol:
        from distrl.algorithms.alphazero.learning import AlphaZeroLearning  # imports torch

        return AlphaZeroLearning(self._settings, self._task, seed, sight, hardware)


def _require_supported(settings: AlphaZeroSettings, task: Task) -> None:
    if task.actions.continuous:
        raise InputError(
            "AlphaZero needs discrete actions, and this environment has continuous ones. Use algorithm=ppo "
            "or algorithm=sac."
        )
    if (actions := JointActions(task.actions).count) > _MAX_ACTIONS:
        raise InputError(
            f"AlphaZero takes up to {_MAX_ACTIONS:,} actions, and this environment has {actions:,}, counting "
            "each combination. Use algorithm=ppo."
        )
    if task.is_game and settings.ranked_rewards:
        raise InputError("Ranked rewards are for one player. Remove alphazero.ranked_rewards.")
    if task.network.shared and (critic_size(task.inputs) or task.network.critic_hidden is not None):
        raise InputError(
            "With network.shared, AlphaZero has no critic of its own for critic_keys or "
            "network.critic_hidden. Set network.shared=false."
        )
    other = "puct" if settings.search == "gumbel" else "gumbel"
    if key := first_changed(settings, _KEYS_BY_SEARCH[other]):
        raise InputError(
            f"The search '{settings.search}' has no use for alphazero.{key}. Remove it, or set "
            f"alphazero.search={other}."
        )
    require_replay_size("alphazero", settings.replay_size, settings.rollout_length, task.envs_per_actor)
    if (size := tree_bytes(task.envs_per_actor, 2 * settings.simulations + 1, actions)) > MAX_TREE_BYTES:
        raise InputError(
            f"An actor's trees would take {size / 2**30:,.1f} GiB; the limit is {MAX_TREE_BYTES >> 30} "
            "GiB. Lower envs_per_actor or alphazero.simulations."
        )
