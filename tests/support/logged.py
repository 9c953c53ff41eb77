"""Logged episodes whose policies' true values are known."""

import csv

import gymnasium as gym
import numpy as np

from distrl.datasets.episodes import Episodes
from distrl.ope.callables import callable_target
from distrl.ope.estimation import estimate

GAMMA, LIMIT = 0.99, 100


def episodes_of(lengths, obs, action, reward, prob=None, is_cut=False, obs_type=np.float32):
    lengths, steps = np.asarray(lengths), len(reward)
    return Episodes(
        *("logs", range(len(lengths)), lengths, np.broadcast_to(is_cut, len(lengths))),
        {"obs": np.asarray(obs, obs_type).reshape(steps, -1)},
        *(np.asarray(action, float).reshape(steps, -1), np.asarray(reward, float)),
        None if prob is None else np.log(prob),
    )


def ope_summary(logs, policy, estimators=("dm", "dr"), gamma=GAMMA, folds=5, model="fqe"):
    """The summary of the estimates. `policy` takes a batch, or is a table [state, action]."""
    ask = policy if callable(policy) else policy.__getitem__
    return estimate(callable_target(ask, logs, batched=True), estimators, gamma, folds, model).summary


def write_table(path, episodes):
    prob = [] if episodes.log_prob is None else [np.exp(episodes.log_prob)]
    is_cut = episodes.is_cut[episodes.episode]
    ends = (episodes.is_last & ~is_cut, episodes.is_last & is_cut)
    columns = episodes.episode, episodes.obs["obs"], episodes.action, episodes.reward, *ends, *prob
    with open(path, "w", newline="") as file:
        names = ["episode_id", "obs", "action", "reward", "terminated", "truncated", "action_prob"]
        csv.writer(file).writerows(
            [names[: len(columns)], *zip(*(one.tolist() for one in columns), strict=True)]
        )
    return path


class Lake:
    """Gymnasium's slippery FrozenLake-v1, from its own table of moves."""

    def __init__(self):
        self.moves = np.zeros((16, 4, 16))
        for state, actions in gym.make("FrozenLake-v1").unwrapped.P.items():
            for action, outcomes in actions.items():
                for chance, after, _, _ in outcomes:
                    self.moves[state, action, after] += chance
        self.goes_on = self.moves[np.arange(16), :, np.arange(16)].min(1) < 1
        self.rewards = np.arange(16) == 15

    def q(self, values):
        return self.moves @ (self.rewards + GAMMA * self.goes_on * values)

    def soft_best(self, epsilon):
        """[state, action]: the best policy, which acts at random with the chance epsilon."""
        values = np.zeros(16)
        for _ in range(1000):
            values = self.q(values).max(1)
        return np.eye(4)[self.q(values).argmax(1)] * (1 - epsilon) + epsilon / 4

    def value(self, policy, limit=LIMIT):
        values = np.zeros(16)
        for _ in range(limit):
            values = (self.q(values) * policy).sum(1)
        return values[0]

    def log(self, policy, count, rng, limit=LIMIT):
        def draw(cdfs):
            return (cdfs < rng.random((len(cdfs), 1)) * 0.999999).sum(1)

        actions, moves = policy.cumsum(1), self.moves.cumsum(2)
        (counts, state, action, reward), running = np.zeros((4, count, limit), int), np.arange(count)
        now = np.zeros(count, int)
        for t in range(limit):
            chosen = draw(actions[now])
            after = draw(moves[now, chosen])
            counts[running, t], state[running, t], action[running, t] = 1, now, chosen
            reward[running, t] = self.rewards[after]
            running, now = running[self.goes_on[after]], after[self.goes_on[after]]
        state, action, reward = (one[counts > 0] for one in (state, action, reward))
        is_cut = np.isin(np.arange(count), running)
        return episodes_of(counts.sum(1), state, action, reward, policy[state, action], is_cut)


def cut_at_random(logs, chance, rng):
    """After each step, the log of an episode stops with that chance."""
    if not chance:
        return logs
    lengths = np.minimum(logs.lengths, rng.geometric(chance, logs.count))
    kept = logs.time < lengths[logs.episode]
    steps = (one[kept] for one in (logs.obs["obs"], logs.action, logs.reward, np.exp(logs.log_prob)))
    return episodes_of(lengths, *steps, logs.is_cut | (lengths < logs.lengths))
