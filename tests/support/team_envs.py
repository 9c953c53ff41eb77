"""Environments with several agents, whose right answers are known."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

LEDGERS = []  # every `Ledger` of this process, in order


class Ledger(AECEnv):
    """Agents move in a random order, and each move pays random agents. It keeps each agent's true steps.

    An observation is the episode's number, the agent's, how often it has moved, and the moves so far. All are
    written into one array, as some environments do.
    """

    def __init__(self, agents=3):
        super().__init__()
        self.possible_agents = [f"player_{number}" for number in range(agents)]
        self.metadata, self.episode, self.shared = {}, 0, np.zeros(4, np.float32)
        self.steps = {agent: [] for agent in self.possible_agents}
        LEDGERS.append(self)

    def observation_space(self, agent):
        return spaces.Box(0, np.inf, (4,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        self.shared[:] = self.episode, self.possible_agents.index(agent), self.own[agent], self.moves
        return self.shared

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng, self.episode = np.random.default_rng(seed), 0
            self.steps = {agent: [] for agent in self.possible_agents}
        self.agents, self.episode, self.moves = list(self.possible_agents), self.episode + 1, 0
        self.own, self.early = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0.0)
        self.rewards, self._cumulative_rewards = dict(self.early), dict(self.early)
        self.terminations, self.truncations = (
            dict.fromkeys(self.agents, False),
            dict.fromkeys(self.agents, False),
        )
        self.infos, self._skip_agent_selection = {agent: {} for agent in self.agents}, None
        self.agent_selection = self.agents[self.rng.integers(len(self.agents))]

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            return self._was_dead_step(action)
        step = {"obs": self.observe(mover).tolist(), "action": action, "reward": self.early[mover]}
        self.steps[mover].append(step | {"terminated": False, "truncated": False})
        self.own[mover], self.moves = self.own[mover] + 1, self.moves + 1
        self._cumulative_rewards[mover] = self.early[mover] = 0.0
        self.rewards = {agent: float(self.rng.integers(-9, 10)) for agent in self.agents}
        self._accumulate_rewards()
        is_cut = self.rng.random() < 0.04
        for agent, reward in self.rewards.items():
            self.terminations[agent] = self.rng.random() < 0.05
            self.truncations[agent] = is_cut and not self.terminations[agent]
            if self.own[agent]:
                last = self.steps[agent][-1]
                last["reward"] += reward
                last["terminated"], last["truncated"] = self.terminations[agent], self.truncations[agent]
                last["final"] = self.observe(agent).tolist()
            else:
                self.early[agent] += reward
        living = [one for one in self.agents if not (self.terminations[one] or self.truncations[one])]
        self.agent_selection = living[self.rng.integers(len(living))] if living else mover
        self._deads_step_first()
        return None


class _Rounds(ParallelEnv):
    """Every agent acts in each of `length` rounds."""

    length = 4

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "rng"):
            self.rng = np.random.default_rng(seed)
        self.agents, self.round = list(self.possible_agents), 0
        return self.deal(), {agent: {} for agent in self.agents}

    def step(self, actions):
        rewards, agents = self.pay(actions), self.agents
        self.round += 1
        is_over = self.round == self.length
        self.agents = [] if is_over else agents
        flags = dict.fromkeys(agents, is_over), dict.fromkeys(agents, False)
        return self.deal(), rewards, *flags, {agent: {} for agent in agents}


class Roles(_Rounds):
    """A picker earns 1 for naming the choice that it sees, out of those that its mask allows.

    The aimer loses the distance between its action and the number that it sees.
    """

    def __init__(self, pickers=2):
        self.possible_agents, self.metadata = [*(f"picker_{n}" for n in range(pickers)), "aimer"], {}

    def observation_space(self, agent):
        if agent == "aimer":
            return spaces.Box(-1, 1, (1,))
        return spaces.Dict({"choice": spaces.Discrete(3), "action_mask": spaces.MultiBinary(4)})

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,)) if agent == "aimer" else spaces.Discrete(4)

    def deal(self):
        self.seen = {agent: self.rng.integers(3) for agent in self.possible_agents}
        self.seen["aimer"] = self.rng.uniform(-1, 1, 1).astype(np.float32)
        mask = np.array([1, 1, 1, 0], np.int8)
        return {
            name: one if name == "aimer" else {"choice": one, "action_mask": mask}
            for name, one in self.seen.items()
        }

    def pay(self, actions):
        assert all(action != 3 for agent, action in actions.items() if agent != "aimer")
        rewards = {agent: float(actions[agent] == self.seen[agent]) for agent in self.agents[:-1]}
        return rewards | {"aimer": -float(abs(actions["aimer"] - self.seen["aimer"])[0])}


class Aimers(Roles):
    """Two roles with continuous actions, of which the second must aim at the opposite of what it sees."""

    def __init__(self):
        self.possible_agents, self.metadata = ["same_0", "opposite_0"], {}

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    action_space = observation_space

    def deal(self):
        self.seen = {agent: self.rng.uniform(-1, 1, 1).astype(np.float32) for agent in self.possible_agents}
        return self.seen

    def pay(self, actions):
        signs = {"same_0": 1, "opposite_0": -1}
        return {one: -float(abs(actions[one] - sign * self.seen[one])[0]) for one, sign in signs.items()}


class Neighbours(_Rounds):
    """Each agent is paid the number that the other sees, whatever either does."""

    length = 1

    def __init__(self):
        self.possible_agents, self.metadata = ["agent_0", "agent_1"], {}

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def deal(self):
        self.seen = self.rng.uniform(-1, 1, (2, 1)).astype(np.float32)
        return dict(zip(self.possible_agents, self.seen, strict=True))

    def pay(self, actions):
        return dict(zip(self.possible_agents, self.seen[::-1, 0].tolist(), strict=True))


class NeighboursWithState(Neighbours):
    def state(self):
        return np.append(self.seen, 7.0)


class Duel(_Rounds):
    """Whoever names the higher number wins 1 from the other."""

    length = 1

    def __init__(self):
        self.possible_agents, self.metadata = ["player_0", "player_1"], {}

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Discrete(5)

    def deal(self):
        return {"player_0": 0, "player_1": 1}

    def pay(self, actions):
        won = float(np.sign(actions["player_0"] - actions["player_1"]))
        return {"player_0": won, "player_1": -won}


def names_its_choice(observation):
    return int(observation["choice"])


def looks_at_the_env(observation, agent, env):
    return env.seen[agent]


def names_two(observation):
    return 2


def names_nine(observation):
    return 9
