"""Refuses what AlphaZero cannot do, and names what can."""

from distrl.algorithms.alphazero.settings import AlphaZeroSettings
from distrl.core.errors import InputError
from distrl.core.interfaces import Task
from distrl.core.search import JointActions
from distrl.mcts.tree import MAX_FOREST_BYTES, forest_bytes
from distrl.replay.rate_limiter import require_replay_size

MAX_ACTIONS = 65536

_OWN_KEYS = {
    "puct": ("puct_weight", "dirichlet_alpha", "dirichlet_share", "temperature", "temperature_moves"),
    "gumbel": ("gumbel_actions", "gumbel_scale"),
}


def require_fit(settings: AlphaZeroSettings, task: Task) -> None:
    if task.actions.continuous:
        raise InputError(
            "AlphaZero needs discrete actions, and this environment has continuous ones. Use algorithm=ppo "
            "or algorithm=sac."
        )
    if (actions := JointActions(task.actions).count) > MAX_ACTIONS:
        raise InputError(
            f"AlphaZero takes up to {MAX_ACTIONS:,} actions, and this environment has {actions:,}, counting "
            "each combination. Use algorithm=ppo."
        )
    if task.is_game and settings.ranked_rewards:
        raise InputError("Ranked rewards are for one player. Remove alphazero.ranked_rewards.")
    other = "puct" if settings.search == "gumbel" else "gumbel"
    for key in _OWN_KEYS[other]:
        if getattr(settings, key) != AlphaZeroSettings.model_fields[key].default:
            raise InputError(
                f"The search '{settings.search}' has no use for alphazero.{key}. Remove it, or set "
                f"alphazero.search={other}."
            )
    require_replay_size("alphazero", settings.replay_size, settings.rollout_length, task.envs_per_actor)
    if (size := forest_bytes(task.envs_per_actor, 2 * settings.simulations + 1, actions)) > MAX_FOREST_BYTES:
        raise InputError(
            f"An actor's trees would take {size / 2**30:,.1f} GiB; the limit is {MAX_FOREST_BYTES >> 30} "
            "GiB. Lower envs_per_actor or alphazero.simulations."
        )
