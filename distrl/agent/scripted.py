"""Players without a network: random actions, or a function of the user's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from distrl.config.policies import PolicySpec
from distrl.connectors.defaults import action_pipeline
from distrl.core.consent import has_consent, mark_used
from distrl.core.errors import InputError, RunError, blame, suggest
from distrl.core.imports import import_trusted
from distrl.core.modules import find_callable
from distrl.core.script_code import is_script_name, script_object
from distrl.core.signatures import named_parameters, require_matching_arguments
from distrl.core.spaces import Spaces
from distrl.core.trust import is_users_own, refusal
from distrl.envs.groups import Turn
from distrl.envs.masks import MaskReader, MaskSource, find_mask
from distrl.envs.results import unbatched
from distrl.exploration.sampling import ActionSampler

Player = Callable[[Sequence[Turn]], Sequence[Any]]  # the environment's action for each turn

RANDOM = "random"
_OFFERED = ("agent", "info", "env", "rng")  # to a script whose signature names them
_NOT_OWN = "is not a function of your own code"


class RandomPlayer:
    """Each legal choice is equally likely, and continuous values are uniform within their bounds."""

    def __init__(self, spaces: Spaces, mask_source: MaskSource, rng: np.random.Generator) -> None:
        self._layout, self._source, self._rng = spaces.layout, mask_source, rng
        self._masks = None if mask_source == "none" else MaskReader(spaces.action)
        self._connectors = action_pipeline([], spaces.action, 1, seed=0, unsquash=True)
        self._sample = ActionSampler(spaces.layout)
        self._sample.set_log_std(np.zeros(spaces.layout.continuous))

    def __call__(self, turns: Sequence[Turn]) -> list[Any]:
        mask = None
        if self._masks:
            mask = self._masks.listed(
                [find_mask(self._source, one.env, one.observation, one.info) for one in turns]
            )
        values = self._rng.uniform(-1, 1, (len(turns), self._layout.continuous))
        action, _ = self._sample(np.zeros((len(turns), self._layout.size)), mask, self._rng, values)
        return list(unbatched(self._connectors.action(action)))


class ScriptedPlayer:
    def __init__(self, function: Callable[..., Any], rng: np.random.Generator) -> None:
        self._function, self._rng = function, rng
        self._name = name = getattr(function, "__name__", type(function).__name__)
        self._wanted = [one for one in list(named_parameters(self._function))[1:] if one in _OFFERED]
        problem = f"The script '{name}' should take an observation, and may name {', '.join(_OFFERED)}"
        require_matching_arguments(self._function, dict.fromkeys(self._wanted), problem, 1)

    def __call__(self, turns: Sequence[Turn]) -> list[Any]:
        if "env" in self._wanted and turns[0].env is None:
            raise InputError(f"The script '{self._name}' reads the environment. Pass it to act, as env=env.")
        with blame("script", self._name):
            actions = [self._function(turn.observation, **self._arguments(turn)) for turn in turns]
        for turn, action in zip(turns, actions, strict=True):
            space = getattr(turn.env, "action_space", None)
            space = space(turn.agent) if callable(space) else space
            if action is None or (isinstance(space, Discrete) and not space.contains(action)):
                raise RunError(
                    f"The script '{self._name}' returned {action!r:.80} for {turn.agent!r}, which is not "
                    "one of its actions."
                )
        return actions

    def _arguments(self, turn: Turn) -> dict[str, Any]:
        return {name: self._rng if name == "rng" else getattr(turn, name) for name in self._wanted}


def scripted_player(policy: PolicySpec, rng: np.random.Generator) -> Player:
    assert policy.settings.script
    if policy.settings.script == RANDOM:
        return RandomPlayer(policy.spaces, policy.config.action_mask, rng)
    return ScriptedPlayer(find_script(policy.settings.script), rng)


def find_script(name: str) -> Callable[..., Any]:
    """Without consent, as in a stored run, it must be defined in the user's own code."""
    if is_script_name(name):
        return script_object(name, "script")
    if ":" not in name:
        raise InputError(f"The script is '{name}', but should be {RANDOM} or module:function.")
    attribute = name.rpartition(":")[2]
    with blame("script", name):
        module = import_trusted(name, "script", lambda: False, _NOT_OWN)
    if (found := find_callable(module, attribute)) is None:
        raise InputError(
            f"script '{name}': the module has no such function.{suggest(attribute, dir(module))}"
        )
    if not (has_consent(name) or is_users_own(str(getattr(found, "__module__", "")))):
        raise refusal("script", name, _NOT_OWN)
    mark_used(name)
    return found
