"""Checks on short episodes of sampled inputs that an ONNX model acts as the loaded policy does."""

import contextlib
from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime  # type: ignore[import-untyped]

from distrl.agent.policy import Policy
from distrl.checkpoint.file import Checkpoint
from distrl.connectors.normalize import Normalize
from distrl.core.arrays import perturbed
from distrl.core.errors import RunError
from distrl.core.specs import Array, Arrays
from distrl.export.interface import Interface, leaf_at, rescaled, sample_inputs

_EPISODES, _STEPS = 16, 5
_TOLERANCE = 2e-3  # of how much each number of an action varies
_ROUNDING = 3e-7  # of its size
_PERTURBED_POLICIES, _WEIGHT_PERTURBATION = 8, 1e-5
_ONLY_FATAL = 4

Episodes = list[Arrays]  # for each step, the inputs [episode, ...]


class ActionCheck:
    """A difference counts unless the policy's own action there depends on rounding, as at a near tie."""

    def __init__(self, policy: Policy, checkpoint: Checkpoint, interface: Interface) -> None:
        self._checkpoint, self._interface = checkpoint, interface
        self._resizes = "resize" in policy.connectors
        try:
            self._played = [self._play(policy, self._sampled(signed=True))]
        except RunError:  # a user's connector may refuse negative values
            self._played = [self._play(policy, self._sampled(signed=False))]
        if typical := self._as_in_training(policy):
            with contextlib.suppress(RunError):
                self._played.append(self._play(policy, typical))

    def differing(self, model: bytes) -> str | None:
        """The name of an action on which the model and the policy disagree, if there is one."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _ONLY_FATAL, 1
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        for episodes, expected in self._played:
            parts = [self._run(session, episodes, rows) for rows in (slice(1), slice(1, None))]
            found = {name: np.concatenate([part[name] for part in parts], 1) for name in expected}
            if misshapen := [name for name in expected if found[name].shape != expected[name].shape]:
                return misshapen[0]
            if any(_excess(found[name], one).any() for name, one in expected.items()) and (
                name := self._beyond_rounding(episodes, expected, found)
            ):
                return name
        return None

    def _beyond_rounding(self, episodes: Episodes, expected: Arrays, found: Arrays) -> str | None:
        rng = np.random.default_rng(0)
        others = [self._play_perturbed(episodes, rng) for _ in range(_PERTURBED_POLICIES)]
        for name, one in expected.items():
            differences = [np.abs(other[name] - one.astype(float)) for other in others]
            variation = np.nan_to_num(np.fmax.reduce(differences))
            allowed = 4 * variation if one.dtype.kind == "f" else np.where(variation, np.inf, 0)
            if (_excess(found[name], one) > allowed).any():
                return name
        return None

    def _sampled(self, signed: bool) -> Episodes:
        ports, spaces = self._interface.observed, self._checkpoint.spaces
        return [sample_inputs(ports, spaces, _EPISODES, step, signed) for step in range(_STEPS)]

    def _as_in_training(self, policy: Policy) -> Episodes:
        """Samples around each normaliser's mean. It would clip those of another scale, or make them equal."""
        ports = self._interface.observed
        episodes: Episodes = []
        for one in (one.scaling for one in policy.connectors if isinstance(one, Normalize)):
            if (port := ports.get(one.column)) and port.shape == one.mean.shape:
                spread = np.divide(2, one.scale, out=np.zeros(port.shape), where=one.scale > 0)
                episodes = [
                    rescaled(step, {one.column: port}, spread, one.mean)
                    for step in episodes or self._sampled(signed=True)
                ]
        return episodes

    def _run(self, session: Any, episodes: Episodes, rows: slice) -> Arrays:
        interface, count = self._interface, len(range(_EPISODES)[rows])
        state = [np.zeros((count, *port.shape), port.dtype) for port in interface.state]
        actions = []
        for observed in episodes:
            given = [*(values[rows] for values in observed.values()), *state]
            results = session.run(None, dict(zip(interface.inputs, given, strict=True)))
            actions.append(results[: len(interface.actions)])
            state = results[len(interface.actions) :]
        return dict(zip(interface.actions, map(np.array, zip(*actions, strict=True)), strict=True))

    def _play_perturbed(self, episodes: Episodes, rng: np.random.Generator) -> Arrays:
        """Plays with weights and inputs changed by somewhat more than two runtimes differ in rounding."""
        weights = {name: _perturbed_weights(one, rng) for name, one in self._checkpoint.policy.items()}
        policy = Policy(replace(self._checkpoint, policy=weights), stochastic=False, seed=None)
        noisy = [{name: self._perturbed_input(one, rng) for name, one in step.items()} for step in episodes]
        return self._play(policy, noisy)[1]

    def _perturbed_input(self, values: Array, rng: np.random.Generator) -> Array:
        if self._resizes and values.dtype == np.uint8:  # a resized pixel may round the other way
            return values - ((rng.random(values.shape) < 0.1) & (values > 0))
        return perturbed(values, rng)

    def _play(self, policy: Policy, episodes: Episodes) -> tuple[Episodes, Arrays]:
        """The actions are [step, episode, ...]."""
        by_episode = []
        for episode in range(_EPISODES):
            policy.reset()
            with np.errstate(all="ignore"):
                by_episode.append([self._act(policy, observed, episode) for observed in episodes])
        steps, ports = list(zip(*by_episode, strict=True)), self._interface.actions
        return episodes, {
            name: np.array([[leaf_at(one, port.path) for one in step] for step in steps])
            for name, port in ports.items()
        }

    def _act(self, policy: Policy, observed: Arrays, episode: int) -> Any:
        given: dict[Any, Any] = {"info": {}}
        for name, port in self._interface.observed.items():
            *keys, last = port.role, *port.path
            parent = given
            for key in keys:
                parent = parent.setdefault(key, {})
            parent[last] = observed[name][episode]
        return policy.act(**given, agent=next(iter(self._checkpoint.spaces.agents), None))


def _excess(found: Array, expected: Array) -> Array:
    """By how much each number is outside its tolerance. Each has its own, since units may differ."""
    allowed = 0.0
    if expected.dtype.kind == "f":
        rounding = max(_ROUNDING, float(np.finfo(expected.dtype).eps))
        allowed = _TOLERANCE * np.ptp(expected.astype(float), (0, 1)) + rounding * np.abs(expected)
    excess = np.abs(found.astype(float) - expected) - allowed
    return np.where(np.isnan(excess), np.inf, excess.clip(0))


def _perturbed_weights(values: Array, rng: np.random.Generator) -> Array:
    if values.dtype.kind == "f" and not values.any():  # a bias that has not been trained
        return np.asarray(rng.uniform(-1e-6, 1e-6, values.shape), values.dtype)
    return perturbed(values, rng, _WEIGHT_PERTURBATION)
