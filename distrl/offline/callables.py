"""Any callable as the policy under judgement."""

import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from distrl.core.action_values import ActionValues
from distrl.core.errors import InputError
from distrl.core.faults import blame
from distrl.core.spaces import ActionLayout, Actions, BoxActions, DiscreteActions, MultiDiscreteActions
from distrl.core.specs import Array, Arrays, Column, Index
from distrl.offline.conformity import action_keys, require_actions
from distrl.offline.episodes import Episodes, Keys
from distrl.offline.target import DRAWS, NO_DENSITY, StepArrays, Target

_STEPS_AT_ONCE = 4096
_ROUNDING = 1e-3  # of probabilities that should add up to 1
_FORMS = (
    "Return an action, a discrete action's probabilities, or a distribution with sample() and log_prob()."
)
_ON_BOUNDS = "some logged actions were clipped to a bound, where a density does not give their probability"


def callable_target(
    policy: Callable[[Any], Any],
    episodes: Episodes,
    greedy: bool,
    batched: bool,
    advance: Callable[[float], None],
) -> Target:
    found = StepArrays(episodes)
    with blame("policy", getattr(policy, "__name__", type(policy).__name__)):
        for rows, answers in _answers(policy, episodes, greedy, batched):
            if any(one.shape[1:] != found.get(name, one).shape[1:] for name, one in answers.items()) or (
                found and answers.keys() != found.keys()
            ):
                raise InputError(
                    f"The policy's answer for {episodes.place(rows[0])} differs in form from its first."
                )
            found.put(rows, answers)
            advance((rows[-1] + 1) / episodes.steps)
    for values in found.values():
        episodes.refuse(
            np.isnan(values) | (values == np.inf), "the policy gave NaN or infinity", "Correct it."
        )
    actions = _actions(episodes, found)
    require_actions(episodes, actions)
    columns = episodes.spaces.columns() if episodes.spaces else {"obs": Column(episodes.obs["obs"].shape[1:])}
    shares, draws, log_prob, obstacle = _odds(episodes, actions, found, greedy)
    return Target(episodes, actions, episodes.obs, columns, shares, draws, log_prob, obstacle)


def _answers(
    policy: Callable[[Any], Any], episodes: Episodes, greedy: bool, batched: bool
) -> Iterator[tuple[Array, Arrays]]:
    """One at a time, the steps come in order, and a policy with `reset` is reset before each episode."""
    reset = getattr(getattr(policy, "__self__", policy), "reset", None)
    obs = _as_given(episodes)
    keys = action_keys(episodes.spaces.action) if episodes.spaces else episodes.keys.get("action", [])

    def ask(rows: Index | int) -> Any:
        answer = policy(_observation(episodes, obs, rows))
        return _in_order(answer, keys) if isinstance(answer, dict) else answer

    for rows in np.split(np.arange(episodes.steps), range(_STEPS_AT_ONCE, episodes.steps, _STEPS_AT_ONCE)):
        if batched:
            yield rows, _read(ask(rows), episodes.action[rows], greedy)
            continue
        answers = []
        for row in rows.tolist():
            if reset and episodes.time[row] == 0:
                reset()
            answers.append(_read(ask(row), episodes.action[row, None], greedy))
            if [one.shape for one in answers[-1].values()] != [one.shape for one in answers[0].values()]:
                raise InputError(
                    f"The policy's answer for {episodes.place(row)} differs in form from its first."
                )
        yield rows, {name: np.concatenate([one[name] for one in answers]) for name in answers[0]}


def _as_given(episodes: Episodes) -> Arrays:
    """A table's one column of whole numbers stands for a discrete observation."""
    if episodes.spaces is None and (obs := episodes.obs["obs"]).shape[1] == 1 and not (obs % 1).any():
        return episodes.obs if "obs" in episodes.keys else {"obs": obs[:, 0].astype(np.int64)}
    return episodes.obs


def _observation(episodes: Episodes, obs: Arrays, rows: Index | int) -> Any:
    leaves = {name: one[rows].copy() for name, one in obs.items()}
    if episodes.spaces is None:
        keys = episodes.keys.get("obs", [()])
        places = {one: [index for index, key in enumerate(keys) if key == one] for one in keys if one}
        return _nested([(one, leaves["obs"][..., at]) for one, at in places.items()] or [((), leaves["obs"])])
    return _nested([(part.path, leaves[name]) for name, part in episodes.spaces.named_parts().items()])


def _nested(leaves: list[tuple[tuple[str | int, ...], Any]]) -> Any:
    if not leaves[0][0]:
        return leaves[0][1]
    keys = dict.fromkeys(path[0] for path, _ in leaves)
    inner = {key: _nested([(path[1:], leaf) for path, leaf in leaves if path[0] == key]) for key in keys}
    return tuple(inner.values()) if list(inner) == list(range(len(inner))) else inner


def _in_order(action: Any, keys: Sequence[Keys]) -> Any:
    """A dict's values in the order of the logs' keys."""
    if not isinstance(action, dict):
        return action
    given, heads = (
        {str(key): one for key, one in action.items()},
        dict.fromkeys(one[0] for one in keys if one),
    )
    if not heads:
        return action
    if given.keys() != heads.keys():
        raise InputError(f"The policy's action has the keys {list(given)}, but the logs' has {list(heads)}.")
    return {head: _in_order(given[head], [one[1:] for one in keys if one[:1] == (head,)]) for head in heads}


def _read(answer: Any, logged: Array, greedy: bool) -> Arrays:
    """`values` [row, value] holds actions or probabilities; `draws` and `log_prob` are a distribution's."""
    rows = len(logged)
    if hasattr(answer, "logits") and logged.shape[1] == 1 and _numbers(answer.probs, rows).shape[1] > 1:
        return {"values": _numbers(answer.probs, rows)}
    if not hasattr(answer, "log_prob"):
        return {"values": _numbers(answer, rows)}
    if greedy:
        return {"values": _numbers(answer.mode, rows)}
    samples = [answer.sample() for _ in range(DRAWS)]
    draws = np.stack([_numbers(one, rows) for one in samples], 1)
    if draws.shape[2] != logged.shape[1]:
        return {"draws": draws}  # refused later, with both sizes
    given = logged.reshape(np.shape(samples[0]))
    given = samples[0].new_tensor(given) if hasattr(samples[0], "new_tensor") else given
    return {"draws": draws, "log_prob": _numbers(answer.log_prob(given), rows).sum(1)}


def _numbers(answer: Any, rows: int) -> Array:
    try:
        if isinstance(answer, dict | tuple):
            parts = answer.values() if isinstance(answer, dict) else answer
            return np.hstack([_numbers(one, rows) for one in parts])
        values = np.array(answer.detach().cpu().numpy() if hasattr(answer, "detach") else answer)
        if values.dtype.kind in "biuf" and values.size and (rows == 1 or len(values) == rows):
            return values.reshape(rows, -1).astype(float)
    except (TypeError, ValueError, InputError):
        pass
    raise InputError(f"The policy returned {reprlib.repr(answer)} for {rows} observations. {_FORMS}")


def _actions(episodes: Episodes, found: Arrays) -> Actions:
    """Probabilities say how many actions there are. Else the logs' spaces do, or the actions that occur."""
    logged, own = episodes.action, found["values"] if "values" in found else found["draws"][:, 0]
    known = episodes.spaces and episodes.spaces.action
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
            f"has {logged.shape[1]}. {_FORMS}"
        )
    if known:
        return known
    both = np.vstack([logged, found.get("draws", own).reshape(-1, size)])
    if (logged % 1).any() or (both % 1).any():
        return BoxActions(shape=(size,), dtype="float32", low=(None,) * size, high=(None,) * size)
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
    episodes.refuse(is_outside, "the policy's action is outside the logs' action space", _FORMS)
    log_prob, obstacle = found.get("log_prob"), NO_DENSITY
    if log_prob is None and not layout.continuous:
        log_prob = np.where((draws[:, 0] == logged).all(1), 0.0, -np.inf)
    elif log_prob is not None and values.sides(logged).any():
        log_prob, obstacle = None, _ON_BOUNDS
    if episodes.choice is not None:
        log_prob, obstacle = None, "the logs' probabilities are from before their action connectors"
    if layout.is_one_choice:
        return (
            (draws == values.low + np.arange(layout.size)).mean(1, dtype=np.float32),
            None,
            log_prob,
            obstacle,
        )
    return None, values.clipped(draws).astype(np.float32), log_prob, obstacle
