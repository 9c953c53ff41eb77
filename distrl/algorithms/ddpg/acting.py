"""The acting half of DDPG, TD3 and SAC. Actions lie in [-1, 1]."""

import numpy as np

from distrl.algorithms.ddpg.settings import DDPGSettings
from distrl.core.interfaces import UNCLIPPED_ACTION, Retraced, Task
from distrl.core.specs import Array, Arrays
from distrl.exploration import correlated
from distrl.exploration.distributions import Continuous
from distrl.exploration.noise import ornstein_uhlenbeck, ornstein_uhlenbeck_moments
from distrl.networks.acting import acting_tower, step_with_memory

OU_NOISE = "state/noise"  # the OU noise minus its initial value, since a view starts an episode at zero
MIN_LOG_STD, MAX_LOG_STD = -5.0, 2.0


class DDPGActing:
    def __init__(
        self, settings: DDPGSettings, task: Task, is_stochastic: bool, rng: np.random.Generator, place: float
    ) -> None:
        self._size, self._is_stochastic, self._rng = task.actions.size, is_stochastic, rng
        self._noise, self._sigma_factor = settings.noise, settings.noise.ladder_factor(place)
        outputs = self._size * (1 + is_stochastic)
        self._tower = acting_tower(task, outputs, layer_norm=settings.normalization == "layer")

    def load(self, weights: Arrays) -> None:
        """The noise scale comes with the weights, so an actor that joins late explores like the others."""
        self._tower.load(weights, "policy")
        self._sigma = self._sigma_factor * float(weights["noise_scale"])
        self._is_warming_up = bool(weights["warming_up"])

    def exploit(self, inputs: Arrays) -> Arrays:
        output, chosen = step_with_memory(self._tower, inputs)
        return chosen | {"action": np.tanh(output[:, : self._size])}

    def explore(self, inputs: Arrays) -> Arrays:
        output, chosen = step_with_memory(self._tower, inputs)
        mean, log_std = output[:, : self._size], output[:, self._size :]
        settings = self._noise
        if self._is_stochastic:
            normal = inputs[correlated.NOISE] if correlated.NOISE in inputs else self._normal(mean)
            action = np.tanh(mean + np.exp(log_std.clip(MIN_LOG_STD, MAX_LOG_STD)) * normal)
        elif settings.kind == "ou":
            noise = ornstein_uhlenbeck(
                inputs[OU_NOISE] + settings.initial_value, settings, self._sigma, self._rng
            )
            action, chosen["noise"] = np.tanh(mean) + noise, noise - settings.initial_value
        else:
            action = np.tanh(mean) + settings.mean + self._sigma * self._normal(mean)
        if self._is_warming_up:
            action = 2 * self._rng.random(mean.shape, np.float32) - 1
        return (
            chosen
            | {"action": action.clip(-1, 1)}
            | ({UNCLIPPED_ACTION: action} if "noise" in chosen else {})
        )

    def retrace(self, inputs: Arrays, action: Array) -> Retraced:
        output, columns = step_with_memory(self._tower, inputs)
        mean, log_std = np.hsplit(output, [self._size])
        best, settings = np.tanh(mean), self._noise
        columns["action"] = action.clip(-1, 1)
        if self._is_stochastic:
            std = np.exp(log_std.clip(MIN_LOG_STD, MAX_LOG_STD))
            shift, share = inputs.get(correlated.NOISE_MEAN, 0.0), inputs.get(correlated.NOISE_STD, 1.0)
            values = Continuous(mean + std * shift, std * share, "tanh", best)
        elif settings.kind == "ou":
            noise, std = ornstein_uhlenbeck_moments(
                inputs[OU_NOISE] + settings.initial_value, settings, self._sigma
            )
            values = Continuous(best + noise, std, "normal", best)
            columns["noise"] = action - best - settings.initial_value
        else:
            values = Continuous(best + settings.mean, self._sigma, "normal", best)
        return Retraced(Continuous(mean, 1.0, "uniform", best) if self._is_warming_up else values, columns)

    def _normal(self, like: Array) -> Array:
        return np.asarray(self._rng.standard_normal(like.shape, np.float32))
