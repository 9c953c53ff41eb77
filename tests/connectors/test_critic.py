"""`critic_keys` and `network.critic_hidden`, from the config to the loaded and the exported policy."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from builders import model_and_collector, resolve, trained_here
from privileged import Lucky, skill

import distrl
from distrl.agent.policy import Policy
from distrl.agent.resolution import Request
from distrl.checkpoint.directory import RunDirectory
from distrl.cli.commands.export import export
from distrl.config.sources import from_command_line
from distrl.core.errors import InputError
from distrl.core.interfaces import Hardware
from distrl.core.specs import CRITIC
from distrl.learner.state import TrainState

LUCKY = "env=privileged:Lucky"
PPO = "envs_per_actor=2 ppo.rollout_length=8 ppo.minibatch_size=16 ppo.epochs=1 env_args.steps=5"
REPLAY = (
    "envs_per_actor=2 env_args.continuous=true ddpg.warmup_steps=8 ddpg.batch_size=8 ddpg.replay_size=999"
)
CASES = {
    "ppo": PPO,
    "shared": f"{PPO} network.shared=true",
    "memory": f"{PPO} network.memory=4 ppo.sequence_length=4",
    "shared memory": f"{PPO} network.memory=4 network.shared=true ppo.sequence_length=4",
    "images and views": f"{PPO} env_args.camera=true views.obs=-1:0 network.encoder_width=8",
    "connectors": f"{PPO} connectors=[flatten,rnd]",
    "td3": f"algorithm=td3 {REPLAY} ddpg.critic_towers=true",
    "sac": f"algorithm=sac {REPLAY}",
    "own algorithm": "algorithm=examples.a2c:A2C critic_keys=privileged envs_per_actor=32",
}


def after_updates(keys, change=lambda batch: batch):
    state, rollout = model_and_collector(
        LUCKY, "network.hidden=[8]", "network.critic_hidden=[7, 6]", *keys.split(), mode="eager"
    )
    for _ in range(2):
        metrics = state.update(change(rollout.collect()))
    return state, metrics


def with_other_luck(batch):
    return replace(batch, arrays=batch.arrays | {CRITIC: batch[CRITIC][::-1].copy()})


@pytest.mark.parametrize("case", CASES)
def test_the_critic_reads_its_keys_and_the_loaded_policy_does_without_them(case):
    state, metrics = after_updates(CASES[case])
    loss = "critic_loss" if "ddpg" in CASES[case] else "value_loss"
    assert metrics[loss] != after_updates(CASES[case], with_other_luck)[1][loss]
    widths = {
        one.shape[0] for name, one in state.snapshot().learning.items() if "critic" in name and one.ndim
    }
    assert {7, 6} <= widths

    policy, env = Policy(state.policy_snapshot(), False, 0), Lucky(**state.parts.algorithm._task.env_args)
    observation = env.reset(seed=0)[0]
    whole = policy.act(observation)
    del observation["privileged"]
    policy.reset()
    assert np.array_equal(policy.act(observation), whole)
    assert CRITIC not in policy.connectors.columns


@pytest.mark.slow
def test_a_search_gives_the_critic_its_keys_and_the_policy_acts_without_them():
    keys = "algorithm=alphazero envs_per_actor=2 alphazero.simulations=2 alphazero.warmup_steps=8"
    keys += " alphazero.batch_size=8 env_args.steps=3"
    state, metrics = after_updates(keys)
    assert metrics["value_loss"] != after_updates(keys, with_other_luck)[1]["value_loss"]
    policy, env = Policy(state.policy_snapshot(), False, 0, env_may_differ=False), Lucky(steps=3)
    assert env.action_space.contains(policy.search(env, *env.reset(seed=0)))
    assert env.action_space.contains(policy.act({"cue": 1}))


@pytest.mark.slow
def test_the_keys_help_when_they_tell_the_outcome_and_the_exported_file_has_no_such_input():
    def score(snapshot):
        policy = Policy(snapshot, False, 0)
        return np.mean([skill(cue, policy.act({"cue": cue})) for cue in range(4)])

    keys = {"env": "privileged:Lucky", "steps": 4096, "envs_per_actor": 16, "ppo.rollout_length": 16}
    told, blind = (
        [trained_here(**keys, seed=seed, env_args={"tells": tells}) for seed in range(3)]
        for tells in (True, False)
    )
    assert [score(one) for one in told] == [1, 1, 1]
    assert np.mean([score(one) for one in blind]) < 0.7

    directory = RunDirectory("run")
    directory.path.mkdir()
    directory.save(told[0])
    export("run", Path("policy.onnx"))
    session = onnxruntime.InferenceSession("policy.onnx")
    assert [one.name for one in session.get_inputs()] == ["obs/cue"]
    assert session.run(None, {"obs/cue": np.arange(4)})[0].tolist() == [0, 1, 2, 3]
    assert distrl.load_policy("run").act({"cue": 2}) == 2


def test_the_critics_vector_is_normalised_by_its_own_statistics():
    state, rollout = model_and_collector(LUCKY, *PPO.split(), mode="eager")
    state.update(batch := rollout.collect())
    luck = batch[CRITIC][:-1].reshape(-1, 1)
    scaled = state.parts.connectors.replay({"obs": np.zeros((16, 4), np.float32), CRITIC: luck})[CRITIC]
    torch.testing.assert_close(scaled, (luck - luck.mean()) / luck.std())


def test_privileged_keys_are_the_critics_by_default_but_not_in_a_run_that_began_otherwise():
    assert resolve(LUCKY)[0].critic_keys == ["privileged"]
    assert resolve(LUCKY, "critic_keys=privileged/luck")[0].critic_keys == ["privileged/luck"]
    stored, spaces = resolve(LUCKY, "critic_keys=[]")
    assert stored.critic_keys == []
    assert Request(from_command_line([LUCKY])).resumed(stored, spaces).critic_keys == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (f"{LUCKY} critic_keys=priviledged", "Did you mean 'privileged'"),
        (f"{LUCKY} critic_keys=[cue,privileged]", "leaves the policy no observation"),
        (f"{LUCKY} network.critic_hidden=[16384,16384,16384]", "the limit is"),
        ("env=CartPole-v1 critic_keys=critic", "Make it a Dict"),
        (f"{LUCKY} views.leak.column={CRITIC}", "which this run does not have"),
        (f"{LUCKY} algorithm=alphazero network.shared=true", "Set network.shared=false"),
    ],
)
def test_keys_that_cannot_work_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        resolve(*keys.split())


def test_a_checkpoint_opens_however_large_the_critics_keys_are():
    config, spaces = resolve(LUCKY, "network.hidden=[256]", "network.critic_hidden=[1]")
    cue, luck = spaces.observation
    spaces = spaces.model_copy(update={"observation": (cue, luck.model_copy(update={"shape": (20_000,)}))})
    directory = RunDirectory("run")
    directory.path.mkdir()
    directory.save(TrainState(config, spaces, Hardware("cpu", "eager"), None).snapshot())
    assert distrl.load_policy("run").act({"cue": 0}) in range(4)
