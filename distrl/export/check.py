"""A few short episodes of sampled inputs, in which a file must act as the loaded policy does."""

from typing import Any

import numpy as np
import onnxruntime  # type: ignore[import-untyped]

from distrl.agent.policy import Policy
from distrl.core.errors import RunError
from distrl.core.spaces import Spaces
from distrl.core.specs import Arrays
from distrl.export.interface import Interface, leaf_at
from distrl.export.samples import sampled

_EPISODES, _STEPS = 8, 5
_TOLERANCE = 2e-3  # of an action's largest value; a resized pixel may round the other way
_TIES = 1  # episodes that may differ, since rounding decides between two choices that are as good
_ONLY_FATAL = 4


class Check:
    def __init__(self, policy: Policy, spaces: Spaces, interface: Interface) -> None:
        self._policy, self._spaces, self._interface = policy, spaces, interface
        try:
            self._play(signed=True)
        except RunError:  # a user's connector may refuse negative values
            self._play(signed=False)

    def differing(self, model: bytes) -> str | None:
        """The name of an action on which the model does not agree."""
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _ONLY_FATAL, 1
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        found = [self._run(session, rows) for rows in (slice(1), slice(1, None))]
        for name in self._interface.actions:
            expected = np.array([step[name] for step in self._actions])  # [step, episode, ...]
            actual = np.concatenate([part[name] for part in found], 1)
            if actual.shape != expected.shape:
                return name
            allowed = _TOLERANCE * np.abs(expected).max(initial=0) if expected.dtype.kind == "f" else 0
            is_near = np.isclose(actual, expected, rtol=0, atol=allowed).swapaxes(0, 1)
            if sum(not episode.all() for episode in is_near) > _TIES:
                return name
        return None

    def _run(self, session: Any, rows: slice) -> Arrays:
        interface, count = self._interface, len(range(_EPISODES)[rows])
        state = [np.zeros((count, *port.shape), port.dtype) for port in interface.state]
        actions = []
        for observed in self._observed:
            given = [*(values[rows] for values in observed.values()), *state]
            results = session.run(None, dict(zip(interface.inputs, given, strict=True)))
            actions.append(results[: len(interface.actions)])
            state = results[len(interface.actions) :]
        return dict(zip(interface.actions, map(np.array, zip(*actions, strict=True)), strict=True))

    def _play(self, signed: bool) -> None:
        ports = self._interface.observed
        self._observed = [sampled(ports, self._spaces, _EPISODES, step, signed) for step in range(_STEPS)]
        by_episode = []
        for episode in range(_EPISODES):
            self._policy.reset()
            by_episode.append([self._act(observed, episode) for observed in self._observed])
        self._actions = [
            {
                name: [leaf_at(one, port.path) for one in step]
                for name, port in self._interface.actions.items()
            }
            for step in zip(*by_episode, strict=True)
        ]

    def _act(self, observed: Arrays, episode: int) -> Any:
        given: dict[Any, Any] = {"info": {}}
        for name, port in self._interface.observed.items():
            *keys, last = port.role, *port.path
            place = given
            for key in keys:
                place = place.setdefault(key, {})
            place[last] = observed[name][episode]
        return self._policy.act(**given, agent=next(iter(self._spaces.agents), None))
