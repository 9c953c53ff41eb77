"""Any callable as the policy under judgement."""

from collections.abc import Callable
from typing import Any

import numpy as np

from distrl.core.action_values import ActionValues
from distrl.core.errors import InputError
from distrl.core.spaces import ActionLayout, Actions, BoxActions, DiscreteActions, MultiDiscreteActions
from distrl.core.specs import Array, Arrays, Column
from distrl.datasets.episodes import Episodes
from distrl.datasets.precision import require_unrounded
from distrl.ope.policy_adapter import FORMS, answers_of
from distrl.ope.target import AIM, NO_DENSITY, Target, certain_log_prob, shares_of
from distrl.ope.validation import require_actions

_ROUNDING = 1e-3  # of probabilities that should add up to 1
_MOST_GUESSED_CHOICES = 256
_ON_BOUNDS = "some logged actions were clipped to a bound, where a density does not give their probability"


def callable_target(
    policy: Callable[[Any], Any],
    episodes: Episodes,
    greedy: bool,
    batched: bool,
    advance: Callable[[float], None],
    actions: Actions | None = None,
) -> Target:
    require_unrounded(episodes)
    found = answers_of(policy, episodes, greedy, batched, advance)
    actions = _actions(episodes, found, actions or (episodes.spaces.action if episodes.spaces else None))
    require_actions(episodes, actions)
    columns = episodes.spaces.columns() if episodes.spaces else {"obs": Column(episodes.obs["obs"].shape[1:])}
    gives_actions = "values" in found and found["values"].shape[1] == episodes.action.shape[1]
    kind = "greedy" if greedy else "given" if gives_actions else "stochastic"
    seen = episodes.obs
    if gives_actions and ActionLayout.of(actions).continuous:
        seen, columns = seen | {AIM: found["values"]}, columns | {AIM: Column(found["values"].shape[1:])}
    return Target(episodes, kind, actions, seen, columns, *_odds(episodes, actions, found, greedy))


def _actions(episodes: Episodes, found: Arrays, known: Actions | None) -> Actions:
    """Probabilities say how many actions there are. Else a known space does, or the actions that occur."""
    logged, own = episodes.action, found["values"] if "values" in found else found["draws"][:, 0]
    if "values" in found and logged.shape[1] == 1 < own.shape[1] and not (logged % 1).any():
        is_wrong = (own < 0).any(1) | (np.abs(own.sum(1) - 1) > _ROUNDING)
        episodes.refuse(
            is_wrong, "the policy's probabilities do not add up to 1", "For logits, take a softmax."
        )
        return DiscreteActions(
            size=own.shape[1], start=known.start if isinstance(known, DiscreteActions) else 0
        )
    if (size := own.shape[1]) != logged.shape[1]:
        raise InputError(
            f"The policy returns {size} values, but the action at {episodes.place(0)} of {episodes.source} "
            f"has {logged.shape[1]}. {FORMS}"
        )
    if known:
        return known
    both = np.vstack([logged, found.get("draws", own).reshape(-1, size)])
    if (logged % 1).any() or np.ptp(logged, axis=0).max() >= _MOST_GUESSED_CHOICES:
        return BoxActions(shape=(size,), dtype="float32", low=(None,) * size, high=(None,) * size)
    if (both % 1).any() or np.ptp(both, axis=0).max() >= _MOST_GUESSED_CHOICES:
        raise InputError(
            f"The actions in {episodes.source} are whole numbers that lie close together, and the policy's "
            "are not. For discrete actions, return one, or a probability for each. Else pass action_space."
        )
    starts, choices = both.min(0).astype(int).tolist(), (np.ptp(both, axis=0) + 1).astype(int).tolist()
    return MultiDiscreteActions(shape=(size,), dtype="int64", choices=choices, starts=starts)


def _odds(
    episodes: Episodes, actions: Actions, found: Arrays, greedy: bool
) -> tuple[Array | None, Array | None, Array | None, str]:
    """A `Target`'s shares, draws, log_prob and obstacle."""
    layout, values, logged = ActionLayout.of(actions), ActionValues(actions), episodes.action
    if "values" in found and found["values"].shape[1] != logged.shape[1]:
        shares = found["values"] / found["values"].sum(1, keepdims=True)
        shares = np.eye(layout.size)[shares.argmax(1)] if greedy else shares
        with np.errstate(divide="ignore"):
            log_prob = np.log(shares[np.arange(len(logged)), (logged[:, 0] - values.low[0]).astype(int)])
        return shares.astype(np.float32), None, log_prob, ""
    draws = found["draws"] if "draws" in found else found["values"][:, None]
    is_outside = values.is_choice & ((values.clipped(draws) != draws) | (draws % 1 != 0))
    episodes.refuse(is_outside, "the policy's action is outside the logs' action space", FORMS)
    log_prob, obstacle = found.get("log_prob"), NO_DENSITY
    if log_prob is None and not layout.continuous:
        log_prob = certain_log_prob(draws[:, 0], logged)
    elif log_prob is not None and values.sides(logged).any():
        log_prob, obstacle = None, _ON_BOUNDS
    if episodes.choice is not None:
        log_prob, obstacle = None, "the logs' probabilities are from before their action connectors"
    if layout.is_one_choice:
        return shares_of(draws, values), None, log_prob, obstacle
    return None, values.clipped(draws), log_prob, obstacle
