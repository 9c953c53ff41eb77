"""`python -m twin_updates MODE CASE ...`, on each rank: trains a model with the others, and a twin alone.

Both get the fragments that the ranks collect. Their states and figures go to `CASE-RANK.npz`.
In the case `mishap`, the last rank fails while the others are in a compiled step.
"""

import os
import sys
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from builders import resolve

from distrl.actor.rollout import Rollout
from distrl.compute.group import DistributedRanks
from distrl.connectors import Connector
from distrl.core.errors import DistrlError, InputError
from distrl.core.fragment import merge
from distrl.core.interfaces import Hardware
from distrl.core.parameters import prefixed
from distrl.learner.state import TrainState
from distrl.telemetry.catalog import ACTOR_PHASES
from distrl.telemetry.stopwatch import Stopwatch

_PPO = "ppo.rollout_length=16 ppo.minibatch_size=25 ppo.epochs=3 ppo.max_grad_norm=0.05"
_DDPG = "env=Pendulum-v1 ddpg.batch_size=33 ddpg.warmup_steps=70 ddpg.updates_per_step=0.07 ddpg.tau=0.1"
# Adam would hide a gradient of the wrong size, and make steps of the rounding in a normalised layer's bias.
_SGD = f"{_DDPG} ddpg.optimizer=sgd ddpg.learning_rate=0.003"
CASES = {
    "ppo": f"env=CartPole-v1 {_PPO}",
    "ppo-kl-stop": f"env=Pendulum-v1 {_PPO} ppo.epochs=9 ppo.target_kl=0.001 ppo.learning_rate=0.003",
    "ppo-memory": f"env=CartPole-v1 {_PPO} network.memory=4 ppo.sequence_length=4",
    "ppo-novelty": f"env=CartPole-v1 {_PPO} connectors=rnd",
    "ddpg": f"algorithm=ddpg {_DDPG} ddpg.max_grad_norm=0.1",
    "ddpg-batch-norm": f"algorithm=ddpg {_SGD} ddpg.normalization=batch ddpg.dropout=0.1",
    "td3": f"algorithm=td3 {_SGD} ddpg.prioritized=true ddpg.n_step=2 ddpg.average_reward=true",
    "sac": f"algorithm=sac {_SGD}",
    "alphazero": "alphazero-tictactoe alphazero.batch_size=33 alphazero.warmup_steps=10 "
    "alphazero.updates_per_step=0.07 alphazero.simulations=2",
    "erratic": f"env=CartPole-v1 {_PPO} connectors=twin_updates:Erratic",
    "mishap": f"algorithm=ddpg {_DDPG}",
}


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


def train(case, mode, group):
    config, spaces = resolve(
        *CASES[case].split(), f"actors={group.size}", "envs_per_actor=3", "network.hidden=[8]", "steps=1000"
    )
    together = TrainState(config, spaces, Hardware("cpu", mode, ranks=group), None)
    alone = TrainState(config, spaces, Hardware("cpu", "traced"), None)
    rollout = Rollout(config, spaces, 100 * group.rank, Stopwatch(*ACTOR_PHASES))
    results = prefixed("start", alone.snapshot().policy)
    for turn in range(3):
        rollout.load(together.parameters)
        own = rollout.collect()
        fragments = [replace(own, arrays=one, source=n) for n, one in enumerate(group.gather(own.arrays))]
        if (case, turn, group.rank) == ("mishap", 2, group.size - 1):
            raise InputError("the gearbox jammed")
        for batch in [merge(fragments)] if config.algorithm == "ppo" else fragments:
            for name, model in (("together", together), ("alone", alone)):
                results |= prefixed(f"{name}/figures", model.update(batch))
    for name, model in (("together", together), ("alone", alone)):
        snapshot = model.snapshot()
        for part in ("policy", "statistics", "learning"):
            results |= prefixed(f"{name}/{part}", getattr(snapshot, part))
        results[f"{name}/updates"] = model.progress.updates
    np.savez(f"{case}-{group.rank}.npz", valid=own.steps, **results)


if __name__ == "__main__":
    torch.set_num_threads(1)
    DistributedRanks(
        "cpu", 300
    ).close()  # it leaves its addresses in the store, as ranks do that torchrun restarts
    time.sleep(int(os.environ["RANK"]) / 2)
    group = DistributedRanks("cpu", 300)
    try:
        with closing(group), group.sharing_failures():
            for case in sys.argv[2:]:
                train(case, sys.argv[1], group)
    except DistrlError as error:
        print(error)
        sys.exit(error.exit_status)
