"""What a model should see, worked out from one whole episode of `random_envs` at a time."""

import numpy as np
from gymnasium import spaces
from random_envs import LIVES, Crowd, branches

ENVS = ["Wanderer", "WandererNextStep-v0", "WandererSameStep-v0", "WandererDisabled-v0", "Crowd"]
FIRST_SEED = 7


def lives_by_slot(env, count):
    agents = Crowd.possible_agents if env == "Crowd" else [None]
    return [LIVES[FIRST_SEED + index, agent] for index in range(count) for agent in agents]


def random_views(rng):
    views = {}
    for index, column in enumerate(["obs", "obs/sum", "obs/camera", "action", "reward", "reward/bonus"] * 2):
        shifts = rng.integers(
            -6, 4 if index > 5 else 1 if column.startswith("obs") else 0, rng.integers(1, 4)
        )
        shift = int(shifts[0]) if rng.random() < 0.3 else shifts.tolist()
        if rng.random() < 0.5:
            views[f"view{index}"] = {"column": column, "shift": shift}
    return views


def encoded_action(space, action):
    """Discrete elements one-hot, then the continuous values."""

    def leaves(space, action):
        if isinstance(space, spaces.Dict | spaces.Tuple):
            keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
            return [leaf for key in keys for leaf in leaves(space[key], action[key])]
        return [(space, np.ravel(action) - np.ravel(getattr(space, "start", 0)))]

    discrete = [
        np.eye(n)[i] for one, x in leaves(space, action) for n, i in zip(branches(one), x, strict=False)
    ]
    return np.concatenate(
        [*discrete, *(x for one, x in leaves(space, action) if isinstance(one, spaces.Box))]
    )


def naive_columns(life, env, statistics):
    vectors = np.array(
        [spaces.flatten(env.observation_space["rest"], one["rest"]) for one in life.observations]
    )
    mean, variance = statistics["normalize/mean"], statistics["normalize/variance"]
    return {
        "obs": ((vectors - mean) / np.sqrt(variance + 1e-26)).clip(-5, 5),
        "obs/sum": [sum(0.5 ** (t - k) * vectors[k] for k in range(t + 1)) for t in range(len(vectors))],
        "obs/camera": [one["camera"].transpose(1, 2, 0) for one in life.observations],
        "action": [encoded_action(env.action_space, action) for action in life.actions],
        **{name: in_units(paid, name, statistics) for name, paid in rewards_of(life).items()},
    }


def rewards_of(life):
    return {"reward": life.rewards, "reward/bonus": [info["bonus"] for info in life.infos[1:]]}


def in_units(rewards, column, state):
    key = f"scales/{column.replace('/', '.')}"
    unit, limit = state.get(f"{key}/unit", 1), state.get(f"{key}/limit", np.inf)  # absent if not viewed
    return np.clip(rewards, -limit, limit) / unit


def naive_view(columns, view, t):
    values, picked = columns[view["column"]], []
    for at in t + np.ravel(view["shift"]):
        if view["column"].startswith("obs"):
            picked.append(values[min(max(at, 0), len(values) - 1)])
        else:
            picked.append(values[at] if 0 <= at < len(values) else np.zeros_like(values[0]))
    if isinstance(view["shift"], int):
        return picked[0]
    return np.concatenate(picked, -1) if view["column"] == "obs/camera" else np.array(picked)


def assert_sees(inputs, row, views, columns, t):
    plain = {name: {"column": name, "shift": 0} for name in ("obs", "obs/sum", "obs/camera")}
    for name in inputs.keys() - {"action_mask"}:
        found, expected = inputs[name][row], naive_view(columns, (plain | views)[name], t)
        if (plain | views)[name]["column"] == "action":
            found = found.clip(-1, 1)  # as the environment got it
        # numpy's assertion is slow, and this runs for every step, so it only sees what is in doubt.
        if np.shape(found) != np.shape(expected) or not (abs(np.float64(found) - expected) <= 1e-4).all():
            np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=name, strict=False)
