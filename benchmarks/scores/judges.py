"""Measures of a run with several agents beyond its mean return."""

import functools
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

import distrl

Figures = dict[str, float]

_GAMES, _EPISODES = 2000, 500
_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def returns_by_policy(run_dir: Path) -> Figures:
    return distrl.evaluate(run_dir, episodes=_EPISODES)["mean_return_by_policy"]


def with_each_side_random(make: Any, run_dir: Path) -> Figures:
    """Each policy's mean return as trained, and when it alone is replaced by random actions."""
    policies = distrl.load_policy(run_dir)
    figures = _returns_by_role(make(), policies, None)
    for role in list(figures):
        figures[f"{role} at random"] = _returns_by_role(make(), policies, role)[role]
    return figures


def _returns_by_role(env: Any, policies: Any, random_role: str | None) -> Figures:
    returns: dict[str, list[float]] = defaultdict(list)
    roles = {agent: agent.rpartition("_")[0] for agent in env.possible_agents}
    for number, agent in enumerate(roles):
        env.action_space(agent).seed(number)
    for seed in range(_EPISODES):
        (observations, _), totals = env.reset(seed=seed), dict.fromkeys(roles, 0.0)
        while env.agents:
            actions = policies.act(observations)
            actions |= {one: env.action_space(one).sample() for one in actions if roles[one] == random_role}
            observations, rewards, *_ = env.step(actions)
            totals = {agent: total + rewards[agent] for agent, total in totals.items()}
        for agent, total in totals.items():
            returns[roles[agent]].append(total)
    return {role: fmean(own) for role, own in returns.items()}


@functools.cache
def _value(mine: frozenset[int], theirs: frozenset[int]) -> int:
    """For the player to move, by minimax."""
    if any(theirs.issuperset(line) for line in _LINES):
        return -1
    return max((-_value(theirs, mine | {cell}) for cell in set(range(9)) - mine - theirs), default=0)


def perfect_tictactoe(observation: Any, rng: np.random.Generator) -> int:
    """A script for PettingZoo's tic-tac-toe: any of the best moves, each equally likely."""
    planes = observation["observation"].reshape(9, 2).T
    mine, theirs = (frozenset(np.flatnonzero(plane).tolist()) for plane in planes)
    values = {cell: -_value(theirs, mine | {cell}) for cell in sorted(set(range(9)) - mine - theirs)}
    return int(rng.choice([cell for cell, value in values.items() if value == max(values.values())]))


def against(opponent: Any, run_dir: Path) -> Figures:
    """The percentages of games won and lost, half of them as the first player."""
    result = distrl.evaluate(run_dir, opponent=opponent, episodes=_GAMES)
    return {"won": 100 * result["wins"] / _GAMES, "lost": 100 * result["losses"] / _GAMES}


def exploitability(game: str, run_dir: Path | str, checkpoint: str | int = "latest") -> Figures:
    """By OpenSpiel, from the policy's probabilities in every information state."""
    from open_spiel.python.algorithms.exploitability import exploitability as measure
    from open_spiel.python.policy import TabularPolicy

    from distrl.envs.games.openspiel_turns import OpenSpielTurns

    env, policy = OpenSpielTurns(game), distrl.load_policy(run_dir, checkpoint=checkpoint)
    table = TabularPolicy(env.game)
    observations = [env.observation_of(state, state.current_player()) for state in table.states]
    shares = np.asarray(policy.probabilities(observations), float)
    table.action_probability_array[:] = shares / shares.sum(1, keepdims=True)
    return {"exploitability": measure(env.game, table)}
