"""Tries whether an environment can be searched: before a run, during it, and for a loaded policy."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np

from distrl.agent.spec import AgentSpec
from distrl.core.interfaces import ActingProtocol
from distrl.core.search import JointActions, random_legal
from distrl.core.specs import MASK, Array, Arrays
from distrl.envs.results import unbatched
from distrl.mcts.restoring.generators import preserved
from distrl.mcts.restoring.hidden import require_nothing_hidden
from distrl.mcts.restoring.snapshots import Snapshots, own_generators
from distrl.mcts.restoring.steering import Steered
from distrl.mcts.restoring.trial import refusing, require_restorable

_RANDOM_SHARE = 0.02  # of a network's actions, so that it does not stay in one place for good


def try_environment(
    name: str,
    parts: AgentSpec,
    make: Callable[[], Any] | None,
    env: Any = None,
    acting: ActingProtocol | None = None,
    seed: int = 0,
) -> None:
    """On instances from `make`, or without it on copies of `env`.

    The actions are random, or those of `acting`'s network, which reaches places that chance does not.
    """
    joint, rng = JointActions(parts.spaces.layout), np.random.default_rng(seed)

    def choose(obs: Arrays, mask: Array | None) -> Any:
        if acting is None or rng.random() < _RANDOM_SHARE:
            action = joint.split(random_legal(joint.legal(mask, 1), rng))
        else:
            inputs = parts.connectors.observation({name: one.copy() for name, one in obs.items()})
            action = acting.explore(inputs | ({} if mask is None else {MASK: mask}))["action"]
        return next(iter(unbatched(parts.action_connectors.action(action))))

    open_spare = (lambda: closing(make())) if make else partial(_spare_copy, name, env)
    with closing(Steered(open_spare)) as steered:
        with closing(Snapshots(make)) as snapshots:
            require_restorable(name, steered, snapshots, parts.reader, choose)
        require_nothing_hidden(name, steered, parts.reader, choose, seed)


@contextmanager
def _spare_copy(name: str, env: Any) -> Iterator[Any]:
    """One that may be reset. It is not closed, since it may share a handle with `env`."""
    snapshots = Snapshots(None)
    with preserved(own_generators(env)), snapshots.guarding(env):
        with refusing(name, env):
            copied, _ = snapshots.take(env)
        yield copied
