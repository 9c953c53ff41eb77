"""The interface of a network for acting: a function of arrays, on whichever device it computes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from distrl.core.specs import Array, Arrays
from distrl.core.views import Inputs

Result = tuple[Array, Array | None]  # the outputs [row, output], and the memory's next state if there is one


class TowerShape(NamedTuple):
    inputs: Inputs
    outputs: int
    is_critic: bool = False


class ActingNetwork(ABC):
    """One step of a `Tower`, or of a policy's and a critic's, whose outputs and states lie side by side."""

    is_asynchronous = False  # the host is free between `start` and its result

    @abstractmethod
    def load(self, weights: Arrays, *names: str) -> None:
        """Copy the weights of the towers that their parent module calls `names`."""

    @abstractmethod
    def __call__(self, inputs: Arrays, state: Array | None) -> Result: ...

    def start(self, inputs: Arrays, state: Array | None) -> Callable[[], Result]:
        """Returns a function that waits for the result. The arguments may change meanwhile."""
        result = self(inputs, state)
        return lambda: result

    def without_critic(self) -> "ActingNetwork":
        """The first tower alone, on the same weights."""
        return self


class SideBySide(ActingNetwork):
    def __init__(self, *towers: ActingNetwork) -> None:
        self._towers = towers

    def load(self, weights: Arrays, *names: str) -> None:
        for tower, name in zip(self._towers, names, strict=True):
            tower.load(weights, name)

    def __call__(self, inputs: Arrays, state: Array | None) -> Result:
        if state is None:
            return np.concatenate([tower(inputs, None)[0] for tower in self._towers], 1), None
        pairs = zip(self._towers, np.hsplit(state, len(self._towers)), strict=True)
        outputs, states = zip(*(tower(inputs, own) for tower, own in pairs), strict=True)
        return np.concatenate(outputs, 1), np.concatenate(states, 1)

    def without_critic(self) -> ActingNetwork:
        return self._towers[0]
