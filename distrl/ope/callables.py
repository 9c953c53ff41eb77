"""Makes a `Target` of the user's callable, which returns actions, their probabilities or a distribution."""

import contextlib
import reprlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from distrl.core.action_values import ActionValues
from distrl.core.errors import InputError, blame
from distrl.core.spaces import Actions, BoxActions, DiscreteActions, MultiDiscreteActions
from distrl.core.specs import Array, Arrays, Column, Index
from distrl.datasets.episodes import Episodes, Keys, require_unrounded
from distrl.ope.target import (
    DRAWS,
    GREEDY_ACTION,
    NO_DENSITY,
    OnProgress,
    StepArrays,
    Target,
    action_frequencies,
    deterministic_log_prob,
    no_progress,
)
from distrl.ope.validation import action_keys, require_actions

_BATCH_STEPS = 4096
_SUM_TOLERANCE = 1e-3  # of probabilities that should add up to 1
_MAX_INFERRED_CHOICES = 256
_HINT = "Return an action, a discrete action's probabilities, or a distribution with sample() and log_prob()."
_ON_BOUNDS = "some logged actions were clipped to a bound, where a density does not give their probability"


def callable_target(
    policy: Callable[[Any], Any],
    episodes: Episodes,
    greedy: bool = False,
    batched: bool = False,
    progress: OnProgress = no_progress,
    actions: Actions | None = None,
) -> Target:
    """`actions` is the action space, which otherwise comes from the logs or is inferred."""
    require_unrounded(episodes)
    outputs, logged = _outputs(policy, episodes, greedy, batched, progress), episodes.action
    actions = actions or (episodes.spaces.action if episodes.spaces else None)
    state = episodes.obs
    columns = episodes.spaces.columns() if episodes.spaces else {"obs": Column(state["obs"].shape[1:])}
    kind = "greedy" if greedy else "stochastic"

    if "values" in outputs and logged.shape[1] == 1 < outputs["values"].shape[1] and not (logged % 1).any():
        probs = _probabilities(episodes, outputs["values"], greedy)
        start = actions.start if isinstance(actions, DiscreteActions) else 0
        require_actions(episodes, actions := DiscreteActions(size=probs.shape[1], start=start))
        with np.errstate(divide="ignore"):
            log_prob = np.log(probs[np.arange(len(logged)), (logged[:, 0] - start).astype(int)])
        values = ActionValues(actions)
        return Target(episodes, kind, values, state, columns, probs.astype(np.float32), None, log_prob, "")

    draws = outputs["draws"] if "draws" in outputs else outputs["values"][:, None]
    values = _action_values(episodes, draws, actions)
    if "values" in outputs:
        kind = "greedy" if greedy else "given"
        if not values.is_choice.all():
            state = state | {GREEDY_ACTION: outputs["values"]}
            columns = columns | {GREEDY_ACTION: Column(logged.shape[1:])}
    logged_log_prob = _log_prob(episodes, values, draws, outputs.get("log_prob"))
    if values.is_choice.tolist() == [True]:
        frequencies = action_frequencies(draws, values)
        return Target(episodes, kind, values, state, columns, frequencies, None, *logged_log_prob)
    return Target(episodes, kind, values, state, columns, None, values.clipped(draws), *logged_log_prob)


def _probabilities(episodes: Episodes, probs: Array, greedy: bool) -> Array:
    """Checks and normalises probabilities [step, choice]."""
    is_wrong = (probs < 0).any(1) | (np.abs(probs.sum(1) - 1) > _SUM_TOLERANCE)
    episodes.refuse(is_wrong, "the policy's probabilities do not add up to 1", "For logits, take a softmax.")
    probs = probs / probs.sum(1, keepdims=True)
    return np.asarray(np.eye(probs.shape[1])[probs.argmax(1)] if greedy else probs)


def _action_values(episodes: Episodes, draws: Array, actions: Actions | None) -> ActionValues:
    """The action space, checked against the logs and the policy's `draws` [step, draw, value]."""
    if draws.shape[2] != episodes.action.shape[1]:
        raise InputError(
            f"The policy returns {draws.shape[2]} values, but the action at {episodes.location(0)} of "
            f"{episodes.source} has {episodes.action.shape[1]}. {_HINT}"
        )
    actions = actions or _infer_actions(episodes, draws)
    require_actions(episodes, actions)
    values = ActionValues(actions)
    is_outside = values.is_choice & ((values.clipped(draws) != draws) | (draws % 1 != 0))
    episodes.refuse(is_outside, "the policy's action is outside the logs' action space", _HINT)
    return values


def _infer_actions(episodes: Episodes, draws: Array) -> Actions:
    """Whole numbers in a small range are discrete, and anything else is continuous."""

    def is_discrete(action: Array) -> bool:
        return not (action % 1).any() and np.ptp(action, axis=0).max() < _MAX_INFERRED_CHOICES

    size = draws.shape[2]
    if not is_discrete(episodes.action):
        return BoxActions(shape=(size,), dtype="float32", low=(None,) * size, high=(None,) * size)
    if not is_discrete(both := np.vstack([episodes.action, draws.reshape(-1, size)])):
        raise InputError(
            f"The actions in {episodes.source} are whole numbers that lie close together, and the policy's "
            "are not. For discrete actions, return one, or a probability for each. Else pass action_space."
        )
    starts, choices = both.min(0).astype(int).tolist(), (np.ptp(both, axis=0) + 1).astype(int).tolist()
    return MultiDiscreteActions(shape=(size,), dtype="int64", choices=choices, starts=starts)


def _log_prob(
    episodes: Episodes, values: ActionValues, draws: Array, given: Array | None
) -> tuple[Array | None, str]:
    """[step] the target's log-probability of the logged action, or the reason why it cannot be used."""
    if episodes.choice is not None:
        return None, "the logs' probabilities are from before their action connectors"
    if given is not None:
        return (None, _ON_BOUNDS) if values.sides(episodes.action).any() else (given, "")
    if values.is_choice.all():
        return deterministic_log_prob(draws[:, 0], episodes.action), ""
    return None, NO_DENSITY


def _outputs(
    policy: Callable[[Any], Any], episodes: Episodes, greedy: bool, batched: bool, progress: OnProgress
) -> Arrays:
    """Calls the policy on every logged step, and returns what `_parse` makes of its answers."""
    outputs = StepArrays(episodes)
    with blame("policy", getattr(policy, "__name__", type(policy).__name__)), _seeded_torch():
        for rows, batch in _batches(policy, episodes, greedy, batched):
            _require_same_form(batch, outputs or batch, episodes, rows[0])
            outputs.put(rows, batch)
            progress((rows[-1] + 1) / episodes.steps)
    for values in outputs.values():
        is_wrong = np.isnan(values) | (values == np.inf)
        episodes.refuse(is_wrong, "the policy gave NaN or infinity", "Correct it.")
    return outputs


def _batches(
    policy: Callable[[Any], Any], episodes: Episodes, greedy: bool, batched: bool
) -> Iterator[tuple[Array, Arrays]]:
    """Unless `batched`, steps come in order, and a policy that has `reset` is reset before each episode."""
    reset = getattr(getattr(policy, "__self__", policy), "reset", None)
    obs = _observations(episodes)
    keys = action_keys(episodes.spaces.action) if episodes.spaces else episodes.keys.get("action", [])

    def call(rows: Index | int, logged: Array) -> Arrays:
        answer = policy(_observation_at(episodes, obs, rows))
        if isinstance(answer, tuple) and logged.shape[1] == 1 and len(set(map(type, answer))) > 1:
            raise InputError(f"The policy returned {reprlib.repr(answer)}, which has several parts. {_HINT}")
        return _parse(_in_key_order(answer, keys), logged, greedy)

    for rows in np.split(np.arange(episodes.steps), range(_BATCH_STEPS, episodes.steps, _BATCH_STEPS)):
        if batched:
            yield rows, call(rows, episodes.action[rows])
            continue
        steps = []
        for row in rows.tolist():
            if reset and episodes.time[row] == 0:
                reset()
            steps.append(call(row, episodes.action[row, None]))
            _require_same_form(steps[-1], steps[0], episodes, row)
        yield rows, {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}


def _seeded_torch() -> contextlib.AbstractContextManager[None]:
    """Makes a torch policy's samples repeatable, without importing torch for any other policy."""
    if (torch := sys.modules.get("torch")) is None:
        return contextlib.nullcontext()
    from distrl.compute.device import seeded

    return seeded(0, torch.device("cpu"))


def _require_same_form(outputs: Arrays, first: Arrays, episodes: Episodes, step: int) -> None:
    forms = [{name: array.shape[1:] for name, array in arrays.items()} for arrays in (outputs, first)]
    if forms[0] != forms[1]:
        raise InputError(f"The policy's answer for {episodes.location(step)} differs in form from its first.")


def _observations(episodes: Episodes) -> Arrays:
    """A table whose observation is one column of whole numbers has a discrete observation."""
    if episodes.spaces is None and "obs" not in episodes.keys:
        obs = episodes.obs["obs"]
        if obs.shape[1] == 1 and not (obs % 1).any() and np.abs(obs).max() < 2.0**63:
            return {"obs": obs[:, 0].astype(np.int64)}
    return episodes.obs


def _observation_at(episodes: Episodes, obs: Arrays, rows: Index | int) -> Any:
    """A copy of the observation, nested as the environment or the table had it."""
    leaves = {name: array[rows].copy() for name, array in obs.items()}
    if episodes.spaces:
        return _nest([(part.path, leaves[name]) for name, part in episodes.spaces.named_parts().items()])
    keys = episodes.keys.get("obs", [])
    columns = {path: [index for index, key in enumerate(keys) if key == path] for path in keys if path}
    return _nest([(path, leaves["obs"][..., at]) for path, at in columns.items()] or [((), leaves["obs"])])


def _nest(leaves: list[tuple[tuple[str | int, ...], Any]]) -> Any:
    """Builds dicts and tuples from pairs of a path and a value."""
    if not leaves[0][0]:
        return leaves[0][1]
    keys = dict.fromkeys(path[0] for path, _ in leaves)
    inner = {key: _nest([(path[1:], leaf) for path, leaf in leaves if path[0] == key]) for key in keys}
    return tuple(inner.values()) if list(inner) == list(range(len(inner))) else inner


def _in_key_order(answer: Any, keys: Sequence[Keys]) -> Any:
    """Orders a mapping by the logged action's keys. Without any, its keys are the actions' numbers."""
    if not hasattr(answer, "items"):
        return answer
    given = {str(key): value for key, value in answer.items()}
    heads = dict.fromkeys(path[0] for path in keys if path) or dict.fromkeys(map(str, range(len(given))))
    if given.keys() != heads.keys():
        raise InputError(f"The policy's answer has the keys {list(given)}, but should have {list(heads)}.")
    return {
        head: _in_key_order(given[head], [path[1:] for path in keys if path[:1] == (head,)]) for head in heads
    }


def _parse(answer: Any, logged: Array, greedy: bool) -> Arrays:
    """Returns either `values` [row, value], which are actions or probabilities, or a distribution's `draws`
    [row, draw, value] and its `log_prob` [row] of the `logged` actions [row, value].
    """
    rows = len(logged)
    if hasattr(answer, "logits") and logged.shape[1] == 1 and _to_array(answer.probs, rows).shape[1] > 1:
        return {"values": _to_array(answer.probs, rows)}
    if not hasattr(answer, "log_prob"):
        return {"values": _to_array(answer, rows)}
    if greedy:
        return {"values": _to_array(answer.mode, rows)}
    samples = [answer.sample() for _ in range(DRAWS)]
    draws = np.stack([_to_array(sample, rows) for sample in samples], 1)
    if draws.shape[2] != logged.shape[1]:
        return {"draws": draws}  # refused later, with both sizes
    action = logged.reshape(np.shape(samples[0]))
    action = samples[0].new_tensor(action) if hasattr(samples[0], "new_tensor") else action
    return {"draws": draws, "log_prob": _to_array(answer.log_prob(action), rows).sum(1)}


def _to_array(answer: Any, rows: int) -> Array:
    """Numbers, arrays or tensors, also in dicts and tuples -> [row, value]"""
    with contextlib.suppress(TypeError, ValueError, InputError):
        if isinstance(answer, dict | tuple):
            parts = answer.values() if isinstance(answer, dict) else answer
            return np.hstack([_to_array(part, rows) for part in parts])
        values = np.array(answer.detach().cpu().numpy() if hasattr(answer, "detach") else answer)
        if values.dtype.kind in "biuf" and values.size and (rows == 1 or len(values) == rows):
            return values.reshape(rows, -1).astype(float)
    raise InputError(f"The policy returned {reprlib.repr(answer)} for {rows} observations. {_HINT}")
