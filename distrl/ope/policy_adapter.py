"""Calls a user's policy on logged observations, and reads its answers."""

import contextlib
import reprlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from distrl.core.errors import InputError, blame
from distrl.core.specs import Array, Arrays, Index
from distrl.datasets.episodes import Episodes, Keys
from distrl.ope.target import DRAWS, StepArrays
from distrl.ope.validation import action_keys

FORMS = "Return an action, a discrete action's probabilities, or a distribution with sample() and log_prob()."
_STEPS_AT_ONCE = 4096


def answers_of(
    policy: Callable[[Any], Any],
    episodes: Episodes,
    greedy: bool,
    batched: bool,
    advance: Callable[[float], None],
) -> Arrays:
    """`values` [step, value] holds actions or probabilities; `draws` and `log_prob` are a distribution's."""
    found = StepArrays(episodes)
    with blame("policy", getattr(policy, "__name__", type(policy).__name__)), _repeatable_draws():
        for rows, answers in _answers(policy, episodes, greedy, batched):
            _require_alike(answers, found, episodes, rows[0])
            found.put(rows, answers)
            advance((rows[-1] + 1) / episodes.steps)
    for values in found.values():
        is_wrong = np.isnan(values) | (values == np.inf)
        episodes.refuse(is_wrong, "the policy gave NaN or infinity", "Correct it.")
    return found


def _repeatable_draws() -> contextlib.AbstractContextManager[None]:
    if (torch := sys.modules.get("torch")) is None:
        return contextlib.nullcontext()
    from distrl.compute.device import seeded

    return seeded(0, torch.device("cpu"))


def _require_alike(answers: Arrays, first: Arrays, episodes: Episodes, step: int) -> None:
    forms = [{name: one.shape[1:] for name, one in arrays.items()} for arrays in (answers, first or answers)]
    if forms[0] != forms[1]:
        raise InputError(f"The policy's answer for {episodes.place(step)} differs in form from its first.")


def _answers(
    policy: Callable[[Any], Any], episodes: Episodes, greedy: bool, batched: bool
) -> Iterator[tuple[Array, Arrays]]:
    """One at a time, the steps come in order, and a policy with `reset` is reset before each episode."""
    reset = getattr(getattr(policy, "__self__", policy), "reset", None)
    obs = _as_given(episodes)
    keys = action_keys(episodes.spaces.action) if episodes.spaces else episodes.keys.get("action", [])

    def ask(rows: Index | int) -> Any:
        answer = policy(_observation(episodes, obs, rows))
        if isinstance(answer, tuple) and episodes.action.shape[1] == 1 and len(set(map(type, answer))) > 1:
            raise InputError(f"The policy returned {reprlib.repr(answer)}, which has several parts. {FORMS}")
        return _in_order(answer, keys)

    for rows in np.split(np.arange(episodes.steps), range(_STEPS_AT_ONCE, episodes.steps, _STEPS_AT_ONCE)):
        if batched:
            yield rows, _read(ask(rows), episodes.action[rows], greedy)
            continue
        answers = []
        for row in rows.tolist():
            if reset and episodes.time[row] == 0:
                reset()
            answers.append(_read(ask(row), episodes.action[row, None], greedy))
            _require_alike(answers[-1], answers[0], episodes, row)
        yield rows, {name: np.concatenate([one[name] for one in answers]) for name in answers[0]}


def _as_given(episodes: Episodes) -> Arrays:
    """A table's one column of whole numbers stands for a discrete observation."""
    if episodes.spaces is None and (obs := episodes.obs["obs"]).shape[1] == 1 and _is_whole(obs):
        return episodes.obs if "obs" in episodes.keys else {"obs": obs[:, 0].astype(np.int64)}
    return episodes.obs


def _is_whole(values: Array) -> bool:
    return bool(not (values % 1).any() and np.abs(values).max() < 2.0**63)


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


def _in_order(answer: Any, keys: Sequence[Keys]) -> Any:
    """A mapping's values in the order of the logs' keys, or else as probabilities by the action's number."""
    if not hasattr(answer, "items"):
        return answer
    given = {str(key): one for key, one in answer.items()}
    heads = dict.fromkeys(one[0] for one in keys if one) or dict.fromkeys(map(str, range(len(given))))
    if given.keys() != heads.keys():
        raise InputError(f"The policy's answer has the keys {list(given)}, but should have {list(heads)}.")
    return {head: _in_order(given[head], [one[1:] for one in keys if one[:1] == (head,)]) for head in heads}


def _read(answer: Any, logged: Array, greedy: bool) -> Arrays:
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
    raise InputError(f"The policy returned {reprlib.repr(answer)} for {rows} observations. {FORMS}")
