"""AlphaZero's acting half: the network, alone or as the judge of a search."""

from collections.abc import Callable

import numpy as np

from distrl.algorithms.alphazero.layout import SO_FAR, SO_FAR_CLIP, critic_inputs, is_bounded
from distrl.algorithms.alphazero.settings import AlphaZeroSettings
from distrl.core.interfaces import Retraced, Task
from distrl.core.search import JointActions, Planner, Simulator
from distrl.core.specs import MASK, Array, Arrays
from distrl.exploration.distributions import JointChoices
from distrl.networks.acting import acting_tower
from distrl.networks.forward import TowerShape


class AlphaZeroActing:
    def __init__(self, settings: AlphaZeroSettings, task: Task, rng: np.random.Generator) -> None:
        self.settings, self.task, self.rng = settings, task, rng
        self.actions, self._is_bounded = JointActions(task.actions), is_bounded(settings, task)
        critic = None if task.network.shared else TowerShape(critic_inputs(task), 1)
        self.network = acting_tower(task, self.actions.count + task.network.shared, critic)
        self._names = ("policy", "critic") if critic else ("policy",)
        self._policy = self.network.without_critic()
        self.has_seen_returns = False

    def load(self, weights: Arrays) -> None:
        self.network.load(weights, *self._names)
        self._value_mean, self._value_std = weights["value_moments"].astype(float)
        self._so_far_mean, self._so_far_scale = weights["so_far_scaling"].astype(float)
        self.has_seen_returns = bool(self._so_far_mean[1])
        self.temperature, self.threshold = float(weights["temperature"]), float(weights["ranked_threshold"])
        self.is_priming = bool(weights["priming"])

    def judge(self, inputs: Arrays, so_far: Array | None) -> Callable[[], tuple[Array, Array]]:
        """The function waits for logits [row, action or more], and values [row] for the side to move."""
        if so_far is not None and not self.task.network.shared:
            scaled = ((so_far - self._so_far_mean) * self._so_far_scale).clip(-SO_FAR_CLIP, SO_FAR_CLIP)
            inputs = inputs | {SO_FAR: scaled.astype(np.float32)}
        wait = self.network.start(inputs, None)

        def judged() -> tuple[Array, Array]:
            output, _ = wait()
            value = output[:, -1].astype(float)
            return output, np.tanh(value) if self._is_bounded else value * self._value_std + self._value_mean

        return judged

    def explore(self, inputs: Arrays) -> Arrays:
        return self._choose(inputs, is_noisy=True)

    def exploit(self, inputs: Arrays) -> Arrays:
        return self._choose(inputs, is_noisy=False)

    def retrace(self, inputs: Arrays, action: Array) -> Retraced:
        return Retraced(JointChoices(*self._options(inputs), self.task.actions.branches), {})

    def planner(self, simulator: Simulator, envs: int, simulations: int | None = None) -> Planner:
        from distrl.algorithms.alphazero.planner import AlphaZeroPlanner  # the network alone needs no numba

        return AlphaZeroPlanner(self, simulator, envs, simulations or self.settings.simulations)

    def _choose(self, inputs: Arrays, is_noisy: bool) -> Arrays:
        logits, legal = self._options(inputs)
        scores = logits + self.rng.gumbel(size=logits.shape) if is_noisy else logits
        return {"action": self.actions.split(np.where(legal, scores, -np.inf).argmax(1))}

    def _options(self, inputs: Arrays) -> tuple[Array, Array]:
        logits = self._policy(inputs, None)[0][:, : self.actions.count]
        return logits, self.actions.legal(inputs.get(MASK), len(logits))
