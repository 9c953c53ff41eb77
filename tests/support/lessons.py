"""Tasks that can be learned with one capability, and not without it."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


def stripes(rng, side, is_upright):
    """Each line is lit at random, so no pixel, and no sum of pixels, tells which way the lines run."""
    image = np.repeat(rng.integers(2, size=(side, 1, 1), dtype=np.uint8) * 255, side, axis=1)
    return image.swapaxes(0, 1) if is_upright else image


class Stripes(gym.Env):
    """One step, which pays 1 for the direction of the stripes. Guessing earns 0.5."""

    action_space = spaces.Discrete(2)

    def __init__(self, side=36):
        self.side = side
        self.observation_space = spaces.Box(0, 255, (side, side, 1), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = self.np_random.integers(2)
        self.seen = self.show()
        return self.seen, {}

    def show(self):
        return stripes(self.np_random, self.side, self.answer)

    def step(self, action):
        return self.seen, float(action == self.answer), True, False, {}


def lamp(is_left):
    image = np.zeros((20, 20, 1), np.uint8)
    image[:, slice(10) if is_left else slice(10, None)] = 255
    return image


class Mirror(Stripes):
    """The lamp shows the answer, or its opposite if `mirrored`. Either part alone says nothing."""

    def __init__(self, keys=("camera", "mirrored")):
        parts = {"camera": spaces.Box(0, 255, (20, 20, 1), np.uint8), "mirrored": spaces.Box(0, 1, (1,))}
        self.observation_space = spaces.Dict({key: parts[key] for key in keys})

    def show(self):
        mirrored = self.np_random.integers(2)
        parts = {"camera": lamp(self.answer ^ mirrored), "mirrored": np.float32([mirrored])}
        return {key: parts[key] for key in self.observation_space}


class Recall(gym.Env):
    """A lamp shines at the first step, and the fourth pays 1 for its side.

    Each side has 50 doors, of which the mask leaves one open. Guessing earns 0.5, or 0.01 without the mask.
    """

    observation_space = spaces.Box(0, 255, (20, 20, 1), np.uint8)
    action_space = spaces.Discrete(100)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.steps = self.np_random.integers(2), 0
        self.doors = self.np_random.integers(50, size=2) + np.array([0, 50])
        return lamp(self.side), {}

    def action_masks(self):
        return np.isin(np.arange(100), self.doors)

    def step(self, action):
        self.steps += 1
        is_last = self.steps == 4
        return lamp(0) * 0, float(is_last and action == self.doors[self.side]), is_last, False, {}


class Patience(gym.Env):
    """Action 0 pays 1 at once. Action 1 pays nothing, but four steps later the info has a `harvest` of 3."""

    observation_space = spaces.MultiDiscrete([5, 2])
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.state = np.array([0, 0])
        return self.state, {}

    def step(self, action):
        steps, sown = self.state
        self.state = np.array([min(steps + 1, 4), sown if steps else action])
        info = {"harvest": 3.0 * sown} if steps == 4 else {}
        return self.state, float(steps == 0 and action == 0), steps == 4, False, info


class Lock(gym.Env):
    """Pays 1 for `length` right digits in a row; a wrong one starts over. Chance does it once in 4^length."""

    action_space = spaces.Discrete(4)

    def __init__(self, length=12):
        self.code = np.random.default_rng(0).integers(4, size=length)
        self.observation_space = spaces.Discrete(length + 1)

    def reset(self, *, seed=None, options=None):
        self.right = self.steps = 0
        return 0, {}

    def step(self, action):
        self.right, self.steps = self.right + 1 if action == self.code[self.right] else 0, self.steps + 1
        is_open = self.right == len(self.code)
        return self.right, float(is_open), is_open, self.steps == 2 * len(self.code), {}


class Shifts(ParallelEnv):
    """Agents arrive a step apart. Each is shown a card, and its third step pays 1 for naming it."""

    possible_agents = ("a", "b", "c", "d")

    def observation_space(self, agent):
        return spaces.Discrete(4)  # three cards, or none

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.cards = dict(zip(self.possible_agents, self.rng.integers(3, size=4), strict=True))
        self.time, self.agents = 0, ["a"]
        return {"a": self.cards["a"]}, {"a": {}}

    def step(self, actions):
        assert all(0 <= action < 3 for action in actions.values())
        self.time += 1
        ages = {agent: self.time - index for index, agent in enumerate(self.possible_agents)}
        here = {agent: age for agent, age in ages.items() if 0 <= age <= 3}
        self.agents = [agent for agent, age in here.items() if age < 3]
        return (
            {agent: 3 if age else self.cards[agent] for agent, age in here.items()},
            {agent: float(age == 3 and actions[agent] == self.cards[agent]) for agent, age in here.items()},
            {agent: age == 3 for agent, age in here.items()},
            dict.fromkeys(here, False),
            {agent: {} for agent in here},
        )


class Order(gym.Env):
    """One step, which costs 1 for each wrong choice and the distance from the amount that was asked for."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Dict(amount=spaces.Box(10, 14, (1,)), choices=spaces.MultiDiscrete([3, 2]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wish = self.np_random.integers(3)
        return self.wish, {}

    def step(self, action):
        wrong = np.sum(action["choices"] != [self.wish, self.wish % 2])
        return self.wish, -wrong - abs(action["amount"][0] - 11 - self.wish), True, False, {}


class Reach(Mirror):
    """`Mirror` with a continuous action, which pays less the further it is from 0 or 4. Guessing earns -2."""

    action_space = spaces.Dict(arm=spaces.Box(-1, 5, (1,)))

    def step(self, action):
        return self.seen, -abs(float(action["arm"][0]) - 4 * self.answer), True, False, {}


class Echo(gym.Env):
    """Shows a number, then nothing. The second step costs the distance from it, and guessing earns -0.5."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number, self.steps = self.np_random.uniform(-1, 1), 0
        return np.float32([self.number, 0]), {}

    def step(self, action):
        self.steps += 1
        is_last = self.steps == 2
        return np.float32([0, 1]), -abs(float(action[0]) - self.number) * is_last, is_last, False, {}


class Steady(gym.Env):
    """Pays 1 at every step, whatever is done. Every third step ends an episode, or only cuts it."""

    observation_space = spaces.Discrete(4)

    def __init__(self, terminates=False, bound=1.0):
        self.terminates, self.action_space = terminates, spaces.Box(-float(bound), float(bound), (1,))

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        is_last = self.steps == 3
        return (
            self.steps * self.terminates,
            1.0,
            is_last and self.terminates,
            is_last and not self.terminates,
            {},
        )
