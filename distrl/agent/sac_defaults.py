"""SAC's defaults for vector observations. They depend on the machine, and on how long a step lasts."""

import math

from distrl.agent.simulator_defaults import MANY_ENVS
from distrl.config.schema import Config
from distrl.config.sources import Tree
from distrl.core.machine import has_nvidia_card
from distrl.core.spaces import Spaces
from distrl.envs.probe import Probe

# With normalised layers and weights of fixed norm, SAC stays stable at rates that plain networks cannot take.
_SETTINGS = {
    "normalization": "layer",
    "fixed_norms": True,
    "learning_rate": {"start": 2e-3, "end": 2e-4},
    "policy_delay": 2,
    "tau": 0.04,
    "initial_temperature": 0.05,
    "recency": 1.0,
    "centering": 0.05,
    "critic_gain": 4.0,
}
# A CPU gets further in the same time with small updates. On a GPU, larger ones cost hardly more.
_CPU_SIZE, _GPU_SIZE = 128, 256
# If steps are short, one action hardly changes a value. If they are long, the old actions in a sum of several
# rewards bias it too much.
_SHORT_STEPS_PER_SECOND, _SHORT_STEPS_SUMMED = 50, 3
_MAX_ACTION_GAIN = 5.0  # about the largest that was measured
# After too few random steps, a robot with several joints often keeps the first way to move that it finds.
_WARMUP_FOR_EACH_VALUE, _MAX_WARMUP, _MAX_WARMUP_SHARE = 1000, 5000, 0.1


def sac_defaults(config: Config, probe: Probe, encoder: str) -> Tree:
    """Has the same keys on every machine, so that a resumed run can keep their values."""
    if config.algorithm != "sac" or encoder != "none":
        return {}
    given = config.algorithm_settings
    if "normalization" in given.model_fields_set and given.normalization == "none":
        return {}
    # A deterministic run must not depend on the machine.
    finds_gpu = config.device == "auto" and not config.deterministic and has_nvidia_card()
    size = _GPU_SIZE if finds_gpu or config.device.startswith("cuda") else _CPU_SIZE
    has_many_envs = probe.simulator_envs * config.actors >= MANY_ENVS
    # Most batched simulators take short steps, and their few updates for each step spread values slowly.
    rate = probe.steps_per_second
    has_short_steps = rate >= _SHORT_STEPS_PER_SECOND if rate else has_many_envs
    settings = _SETTINGS | {
        "target_entropy": -probe.spaces.layout.continuous / 2,
        "action_gain": _action_gain(probe.spaces),
        "n_step": _SHORT_STEPS_SUMMED if has_short_steps else 1,
    }
    if not has_many_envs:
        settings |= {"batch_size": size, "warmup_steps": _warmup_steps(probe.spaces, config.steps)}
    return {"network": {"hidden": [size, size]}, "ddpg": settings}


def _warmup_steps(spaces: Spaces, steps: int) -> int:
    wanted = min(_WARMUP_FOR_EACH_VALUE * spaces.layout.continuous, _MAX_WARMUP)
    return max(min(wanted, int(_MAX_WARMUP_SHARE * steps)), _WARMUP_FOR_EACH_VALUE)


def _action_gain(spaces: Spaces) -> float:
    """Gives the action about as much weight in a critic's first layer as the whole observation."""
    values = sum(math.prod(part.shape) for part in spaces.observation)
    return round(min(max(math.sqrt(values / max(spaces.layout.continuous, 1)), 1.0), _MAX_ACTION_GAIN), 1)
