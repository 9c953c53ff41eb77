"""A spare instance of an environment, whose random draws a trial decides."""

import contextlib
from collections.abc import Callable
from typing import Any

from distrl.core.specs import Array, Arrays
from distrl.mcts.restoring.generators import common_generators, generators_in, preserved, reseed
from distrl.mcts.restoring.scripting import positions
from distrl.mcts.restoring.snapshots import constants_of, layers

# From an observation [1, ...] and its mask [1, action] to an action as the environment takes it.
Choose = Callable[[Arrays, Array | None], Any]
Open = Callable[[], contextlib.AbstractContextManager[Any]]


class Steered:
    """Once it is closed, every generator that it shares with other instances is as it was."""

    def __init__(self, open_spare: Open) -> None:
        self._open_spare, self._instance = open_spare, contextlib.ExitStack()
        self._undo = contextlib.ExitStack()
        with preserved(common_generators(())), open_spare() as env:
            self.common = common_generators(type(layer) for layer in layers(env))
        self._undo.enter_context(preserved(self.common))
        self._undo.callback(self._instance.close)
        self.env: Any = None

    def close(self) -> None:
        self._undo.close()

    def renew(self, seed: int = 0) -> bool:
        """A new instance, since some carry things over between episodes. True if making it drew numbers."""
        self._instance.close()
        _seed(self.common, seed)
        before = positions(self.common)
        self.env = self._instance.enter_context(self._open_spare())
        # Gymnasium makes these at their first use, which would then have no seed.
        made = [one.np_random for one in (self.env.unwrapped, *_spaces(self.env))]
        self._instance.enter_context(preserved(generators_in([made, _spaces(self.env)])))
        return before != positions(self.common)

    def generators(self, env: Any = None) -> list[Any]:
        """Of this instance, or of a copy."""
        env = self.env if env is None else env
        found = generators_in([env, _spaces(env)], constants_of(layers(env))) + self.common
        return list({id(one): one for one in found}.values())

    def seed(self, seed: int, env: Any = None) -> list[Any]:
        """Returns the generators."""
        _seed(generators := self.generators(env), seed)
        return generators


def _seed(generators: list[Any], seed: int) -> None:
    """All get the same one, since a copy need not hold its generators in the same order."""
    for generator in generators:
        reseed(generator, seed)


def _spaces(env: Any) -> list[Any]:
    """A class's own are not among an instance's attributes."""
    return [space for layer in layers(env) for space in (layer.observation_space, layer.action_space)]
