"""AlphaZero's acting half: the network, which acts alone or evaluates the leaves of a search."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from distrl.algorithms.alphazero.planner import SO_FAR, AlphaZeroPlanner
from distrl.algorithms.alphazero.settings import AlphaZeroSettings
from distrl.core.interfaces import Retraced, Task
from distrl.core.search import JointActions, Planner, Simulator
from distrl.core.specs import MASK, Array, Arrays, Column
from distrl.core.views import Inputs
from distrl.exploration.distributions import JointChoices
from distrl.networks.acting import acting_tower
from distrl.networks.forward import TowerShape

SO_FAR_CLIP = 10.0  # in standard deviations


def is_bounded(settings: AlphaZeroSettings, task: Task) -> bool:
    """If so, values pass through tanh. Otherwise the critic learns standardised values."""
    return task.is_game or settings.ranked_rewards is not None


def critic_inputs(task: Task) -> Inputs:
    extra = {} if task.is_game else {SO_FAR: Column((2,))}
    return replace(task.inputs, acting=task.inputs.acting | extra, training=task.inputs.training | extra)


class AlphaZeroActing:
    def __init__(self, settings: AlphaZeroSettings, task: Task, rng: np.random.Generator) -> None:
        self._settings, self._task, self._rng = settings, task, rng
        self._actions, self.is_bounded = JointActions(task.actions), is_bounded(settings, task)
        critic = None if task.network.shared else TowerShape(critic_inputs(task), 1, is_critic=True)
        self.network = acting_tower(task, self._actions.count + task.network.shared, critic)
        self._names = ("policy", "critic") if critic else ("policy",)
        self._policy = self.network.without_critic()
        self.is_asynchronous, self.has_intermediate_rewards = self.network.is_asynchronous, False

    def load(self, weights: Arrays) -> None:
        self.network.load(weights, *self._names)
        self._value_mean, self._value_std = weights["value_moments"].astype(float)
        self._so_far_mean, self._so_far_scale = weights["so_far_scaling"].astype(float)
        self.has_intermediate_rewards = bool(self._so_far_mean[1])
        self.temperature, self.threshold = float(weights["temperature"]), float(weights["ranked_threshold"])
        self.is_priming = bool(weights["priming"])

    def predict(self, inputs: Arrays, so_far: Array | None) -> Callable[[], tuple[Array, Array]]:
        """Returns a function that waits for logits [row, action or more] and the mover's values [row]."""
        if so_far is not None and not self._task.network.shared:
            scaled = ((so_far - self._so_far_mean) * self._so_far_scale).clip(-SO_FAR_CLIP, SO_FAR_CLIP)
            inputs = inputs | {SO_FAR: scaled.astype(np.float32)}
        wait = self.network.start(inputs, None)

        def result() -> tuple[Array, Array]:
            output, _ = wait()
            value = output[:, -1].astype(float)
            return output, np.tanh(value) if self.is_bounded else value * self._value_std + self._value_mean

        return result

    def explore(self, inputs: Arrays) -> Arrays:
        return self._choose(inputs, is_noisy=True)

    def exploit(self, inputs: Arrays) -> Arrays:
        return self._choose(inputs, is_noisy=False)

    def retrace(self, inputs: Arrays, action: Array) -> Retraced:
        return Retraced(JointChoices(*self._logits_and_legal(inputs), self._task.actions.branches), {})

    def planner(self, simulator: Simulator, envs: int, simulations: int | None = None) -> Planner:
        settings = self._settings.model_copy(
            update={"simulations": simulations or self._settings.simulations}
        )
        return AlphaZeroPlanner(settings, self._task, self, simulator, envs, self._rng)

    def _choose(self, inputs: Arrays, is_noisy: bool) -> Arrays:
        logits, legal = self._logits_and_legal(inputs)
        scores = logits + self._rng.gumbel(size=logits.shape) if is_noisy else logits
        return {"action": self._actions.split(np.where(legal, scores, -np.inf).argmax(1))}

    def _logits_and_legal(self, inputs: Arrays) -> tuple[Array, Array]:
        logits = self._policy(inputs, None)[0][:, : self._actions.count]
        return logits, self._actions.legal(inputs.get(MASK), len(logits))
