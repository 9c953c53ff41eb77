"""Refuses what the off-policy algorithms cannot do, and names what can."""

from distrl.algorithms.ddpg.settings import DDPGSettings
from distrl.core.errors import InputError
from distrl.core.interfaces import Task
from distrl.core.spaces import LARGEST_REAL_BOUND
from distrl.exploration.noise import NoiseSettings
from distrl.replay.rate_limiter import require_replay_size


def require_fit(name: str, settings: DDPGSettings, task: Task, is_stochastic: bool) -> None:
    bounds, network = list(zip(task.actions.low, task.actions.high, strict=True)), task.network
    if task.actions.branches:
        raise InputError(
            f"{name} needs continuous actions, and this environment has discrete ones. Use algorithm=ppo."
        )
    for index, (low, high) in enumerate(bounds):
        if max(-low, high) >= LARGEST_REAL_BOUND:
            raise InputError(
                f"{name} needs bounds on every action, and action {index} runs from {low:g} to {high:g}. "
                "Give the action space finite bounds, or use algorithm=ppo."
            )
    if not task.rescales_actions and any(pair != (-1, 1) for pair in bounds):
        raise InputError(
            f"{name} acts between -1 and 1, and the bounds are others. Set rescale_actions=true."
        )
    if network.memory:
        raise InputError(
            f"{name} does not train network.memory. Show it the last steps with views.obs=-3:0, or use "
            "algorithm=ppo."
        )
    if settings.relu_bias and network.activation != "relu":
        raise InputError(f"ddpg.relu_bias needs network.activation=relu, not {network.activation}.")
    if settings.critic_towers and len(network.hidden) < 2:
        raise InputError(
            "ddpg.critic_towers needs two or more sizes in network.hidden: the towers, then their join."
        )
    if settings.normalization == "batch" and settings.batch_size < 2:
        raise InputError(
            "ddpg.normalization=batch needs a ddpg.batch_size of 2 or more. Raise it, or use layer."
        )
    if is_stochastic and settings.noise != NoiseSettings():
        raise InputError("SAC explores with its own policy. Remove ddpg.noise, or use algorithm=td3.")
    _require_effect(name, settings, is_stochastic)
    if max(settings.importance_exponent.start, settings.importance_exponent.end) > 1:
        raise InputError("ddpg.importance_exponent should be from 0 to 1, which undoes all of the bias.")
    require_replay_size("ddpg", settings.replay_size, settings.rollout_length, task.envs_per_actor)
    if settings.model:
        _require_model_fit(settings, task, is_stochastic)


def _require_effect(name: str, settings: DDPGSettings, is_stochastic: bool) -> None:
    """A key that is set in vain is a mistake."""
    for key in ("target_noise",) if is_stochastic else ("initial_temperature", "target_entropy"):
        if getattr(settings, key) != DDPGSettings.model_fields[key].default:
            other = "td3" if is_stochastic else "sac"
            raise InputError(f"{name} has no use for ddpg.{key}. Remove it, or use algorithm={other}.")
    for key in ("theta", "dt", "start") if settings.noise.kind == "gaussian" else ():
        if getattr(settings.noise, key) != NoiseSettings.model_fields[key].default:
            raise InputError(
                f"Gaussian noise has no {key}. Remove ddpg.noise.{key}, or set ddpg.noise.kind=ou."
            )


def _require_model_fit(settings: DDPGSettings, task: Task, is_stochastic: bool) -> None:
    obstacles = {
        "connectors, views or normalize_observations=true": not task.is_plain,
        "further reward signals": len(task.signals) > 1,
        "a network.encoder": task.network.encoder != "none",
        "ddpg.n_step above 1": settings.n_step > 1,
        "ddpg.critic_towers": settings.critic_towers,
        "algorithm=sac": is_stochastic,
    }
    for obstacle, is_there in obstacles.items():
        if is_there:
            raise InputError(f"ddpg.model does not work with {obstacle}. Do without one of the two.")
