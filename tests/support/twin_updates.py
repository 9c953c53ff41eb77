"""`python -m twin_updates MODE`, on each rank: trains a model with the others, and a twin alone.

Each rank gets its own fragment, and the twin gets them side by side. A twin with a replay is given the
minibatches that the ranks have drawn. Their states and figures go to `CASE-RANK.npz`.
In the case `mishap`, the last rank fails while the others are in a compiled step.
"""

import os
import shutil
import sys
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from builders import resolve
from programs import ROOT

from distrl.actor.rollout import Rollout
from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.saver import Saver
from distrl.compute.group import DistributedRanks
from distrl.connectors import Connector
from distrl.core.episode_stats import RecentEpisodes
from distrl.core.errors import DistrlError, InputError
from distrl.core.fragment import merge
from distrl.core.interfaces import Hardware
from distrl.core.parameters import prefixed
from distrl.core.rank_batches import gather_fragments
from distrl.learner.batch import BatchCounter
from distrl.learner.distributed.restoring import ReplayLoader
from distrl.learner.distributed.saving import ReplayShares
from distrl.learner.state import TrainState
from distrl.telemetry.catalog import ACTOR_PHASES
from distrl.telemetry.stopwatch import Stopwatch

_PPO = "ppo.rollout_length=16 ppo.minibatch_size=96 ppo.epochs=3 ppo.max_grad_norm=0.05"
_DDPG = "env=Pendulum-v1 ddpg.batch_size=33 ddpg.warmup_steps=70 ddpg.updates_per_step=0.07 ddpg.tau=0.1"
# Adam would hide a gradient of the wrong size, and make steps of the rounding in a normalised layer's bias.
_SGD = f"{_DDPG} ddpg.optimizer=sgd ddpg.learning_rate=0.003"
_ALPHAZERO = "alphazero.batch_size=33 alphazero.warmup_steps=10 alphazero.updates_per_step=0.07"
_ALPHAZERO += " alphazero.simulations=2"
CASES = {
    "ppo": f"env=Pendulum-v1 {_PPO} views.reward=-1 ppo.desired_kl=0.0001",
    "ppo-kl-stop": f"env=Pendulum-v1 {_PPO} ppo.epochs=9 ppo.target_kl=0.001 ppo.learning_rate=0.003",
    "ppo-memory": f"env=CartPole-v1 {_PPO} network.memory=4 ppo.sequence_length=4",
    "ppo-idle": f"env=Pendulum-v1 {_PPO}",
    "ddpg": f"algorithm=ddpg {_DDPG} ddpg.max_grad_norm=0.1 normalize_observations=true",
    "ddpg-batch-norm": f"algorithm=ddpg {_SGD} ddpg.normalization=batch",
    "td3": f"algorithm=td3 {_SGD} ddpg.prioritized=true ddpg.n_step=2 ddpg.average_reward=true",
    "sac-idle": f"algorithm=sac {_SGD} ddpg.warmup_steps=10",
    "sac-memory": f"algorithm=sac {_SGD} network.memory=4 ddpg.sequence_length=3 ddpg.burn_in=2 "
    "ddpg.prioritized=true",
    "dqn": "algorithm=dqn env=tabular:Table dqn.batch_size=33 dqn.warmup_steps=70 dqn.updates_per_step=0.07 "
    "dqn.prioritized=true dqn.quantiles=2",
    "alphazero": f"alphazero-tictactoe {_ALPHAZERO}",
    "alphazero-ranked": f"alphazero-binpacking {_ALPHAZERO} alphazero.ranked_rewards.priming_episodes=0",
    # These have no twin, since what their connectors learn follows rank 0.
    "novelty-idle": f"env=CartPole-v1 {_PPO} ppo.minibatch_size=25 connectors=rnd",
    "erratic": f"env=CartPole-v1 {_PPO} connectors=twin_updates:Erratic",
}
FIXTURES = ("run-format-4", "run-format-4-sac")


class Erratic(Connector):
    """Learns something else in every process."""

    shift = np.zeros(1)

    def observation(self, obs, carry):
        return {"obs": obs["obs"] + self.shift}

    def learn(self, obs):
        self.shift = np.random.default_rng().normal(size=1)

    def state(self):
        return {"shift": self.shift}

    def load(self, state):
        self.shift = state["shift"]


def share_minibatches(together, alone, group):
    """The twin's learning half takes the ranks' minibatches side by side, in place of its own."""
    name, drawn = "_draw" if hasattr(alone, "_draw") else "_batches", []
    draw = getattr(together, name)

    def recorded(first, batches):
        count, columns = batches if name == "_draw" else len(batches), draw(first, batches)
        named = columns if isinstance(columns, dict) else dict(enumerate(columns))
        own = {f"{n:02}": one.unflatten(0, (count, -1)).numpy() for n, one in enumerate(named.values())}
        parts = group.gather(own)
        joined = [torch.cat([torch.tensor(one[key]) for one in parts], 1).flatten(0, 1) for key in own]
        drawn.append(dict(zip(named, joined, strict=True)) if isinstance(columns, dict) else joined)
        return columns

    setattr(together, name, recorded)
    setattr(alone, name, lambda *_: drawn.pop(0))


def without_steps(fragment):
    arrays = {name: one[:0] for name, one in fragment.arrays.items() if name.startswith(("final", "episode"))}
    arrays |= dict.fromkeys(("valid", "terminated", "truncated"), np.zeros_like(fragment["valid"]))
    return replace(fragment, arrays=fragment.arrays | arrays)


def as_resident(fragment):
    """With tensors where an actor in the learner's process has them."""
    names = fragment.arrays.keys() & {"obs", "final_obs", "action", "log_prob"}
    return replace(fragment, arrays=fragment.arrays | {name: torch.tensor(fragment[name]) for name in names})


def train(case, mode, group):
    keys = CASES["ddpg" if case == "mishap" else case].split()
    config, spaces = resolve(
        *keys, f"actors={group.size}", "envs_per_actor=3", "network.hidden=[8]", "steps=1000"
    )
    together = TrainState(config, spaces, Hardware("cpu", mode, ranks=group), None)
    alone = TrainState(config, spaces, Hardware("cpu", "eager"), None)
    if alone.replay_store:
        share_minibatches(together._learning, alone._learning, group)
    rollout = Rollout(config, spaces, 100 * group.rank, Stopwatch(*ACTOR_PHASES))
    results, counter, episodes = (
        prefixed("start", alone.snapshot().policy),
        BatchCounter(group),
        RecentEpisodes(),
    )
    for turn in range(3):
        rollout.load(together.parameters)
        own = rollout.collect()
        if case.endswith("idle") and turn == group.rank * 2:
            own = without_steps(own)
        if case == "ppo-memory" and group.rank:  # as if the agents were absent
            own["valid"][-3:] &= own.done[-3:]
        joined = merge(gather_fragments(group, [own]))
        if (case, turn, group.rank) == ("mishap", 2, group.size - 1):
            raise InputError("the gearbox jammed")
        own = as_resident(own) if case in ("ppo-kl-stop", "ddpg") else own
        together.progress.note_recent(counter.add(own, [own]).recent)
        alone.progress.note_recent(episodes.add(joined, range(group.size)))
        results |= prefixed("together/figures", together.update(own))
        if (case, turn) == ("sac-idle", 0):  # rank 0 has nothing to draw, so the updates wait
            results["early_updates"], alone._learning._learn = together.progress.updates, lambda count: False
        results |= prefixed("alone/figures", alone.update(joined))
        vars(alone._learning).pop("_learn", None)
    for name, model in (("together", together), ("alone", alone)):
        snapshot = model.snapshot()
        for part in ("policy", "statistics", "learning"):
            results |= prefixed(f"{name}/{part}", getattr(snapshot, part))
        progress = model.progress.model_dump(exclude_none=True, exclude={"starts", "mean_return_by_policy"})
        results |= prefixed(f"{name}/progress", progress)
    if case == "td3":
        sampler, buffer = together._learning._sampler, together._learning._buffer
        rows = sampler.draw(range(1), together._learning._shard.rows)
        results |= {"rows": rows[0], "importance": sampler.importance(rows, 0.5)[0]}
        results["priorities"] = sampler.priorities(torch.arange(buffer.head))
        results["capacity"] = buffer.capacity
        save(together, "td3", group)
        results |= prefixed("resumed", resume("td3", group).snapshot().learning)
    np.savez(f"{case}-{group.rank}.npz", valid=own.steps, **results)


def save(state, path, group):
    shares, directory = ReplayShares(group, state), RunDirectory(path)
    with shares.serving():
        if not group.rank:
            directory.path.mkdir(exist_ok=True)
            with closing(
                Saver(directory, 0, lambda: shares.completed(state.snapshot()), shares.stores)
            ) as saver:
                saver.save()
    group.gather_ints()


def resume(path, group):
    stored, loader = (
        RunDirectory(path).latest(),
        ReplayLoader(group, RunDirectory("none" if group.rank else path)),
    )
    hardware = Hardware("cpu", "eager", ranks=group)
    return TrainState(stored.config, stored.spaces, hardware, stored, loader.blocks, loader.own_state)


def divide_fixture(name, group):
    if not group.rank:
        shutil.copytree(ROOT / "tests/fixtures" / name, name)
    group.gather_ints()
    save(resume(name, group), name, group)


if __name__ == "__main__":
    torch.set_num_threads(1)
    DistributedRanks(
        "cpu", 300
    ).close()  # it leaves its addresses in the store, as ranks do that torchrun restarts
    time.sleep(int(os.environ["RANK"]) / 2)
    group = DistributedRanks("cpu", 300)
    try:
        with closing(group), group.sharing_failures():
            for name in FIXTURES:
                divide_fixture(name, group)
            for case in (*CASES, "mishap"):
                train(case, sys.argv[1], group)
    except DistrlError as error:
        print(error)
        sys.exit(error.exit_status)
