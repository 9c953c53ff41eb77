"""`network.memory` with the algorithms that learn from a replay."""

from pathlib import Path

import numpy as np
import pytest
import torch
from builders import model_and_collector, trained_here
from dataless import Traffic
from valued import SEEN

from distrl.agent.policy import Policy
from distrl.algorithms.off_policy import allocation
from distrl.connectors.inputs import InputBuilder
from distrl.core.interfaces import UPDATES, Hardware
from distrl.datasets.recording import read_recording
from distrl.evaluation.episodes import evaluate
from distrl.learner.state import TrainState
from distrl.ope.trained_policy import LoggedPolicyEvaluator

REPLAY = (
    "{warmup_steps: 4, batch_size: 7, rollout_length: 8, updates_per_step: 0.25, learning_rate: 0.03, "
    "sequence_length: 2, burn_in: 1, prioritized: true, replay_size: 999}"
)
BOX = "env_args.actions=box", f"ddpg={REPLAY}"
CASES = {
    "dqn": ("algorithm=dqn", f"dqn={REPLAY}", "env_args.masked=true", "critic_keys=[]"),
    "ddpg": ("algorithm=ddpg", *BOX, "network.encoder=toy_networks:Untidy"),
    "sac": ("algorithm=sac", *BOX, "critic_keys=secret", "env_args.camera=true", "network.encoder_width=4"),
}


def trained(case):
    small = "envs_per_actor=1", "network.hidden=[8]", "network.memory=4"
    state, rollout = model_and_collector("env=valued:Watched", *small, *CASES[case], mode="eager")
    for _ in range(2):
        state.update(rollout.collect())
        rollout.load(state.parameters)
    return state, rollout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "algorithm", "section", "at_least"),
    [("lessons:Shifts", "dqn", "dqn", 0.95), ("lessons:Echo", "sac", "ddpg", -0.15)],
)
def test_what_an_earlier_step_showed_is_recalled(env, algorithm, section, at_least):
    """Without memory, the most that a policy can expect is 1/3 in `Shifts`, and -0.5 in `Echo`."""
    replay = {"warmup_steps": 200, "batch_size": 32, "updates_per_step": 0.25, "learning_rate": 0.01}
    replay |= {"sequence_length": 2, "burn_in": 2, "tau": 0.1}
    keys = {"algorithm": algorithm, section: replay, "network": {"memory": 8, "hidden": [32]}}
    assert evaluate(trained_here(env=env, steps=1500, **keys), 50, 0, False, None).mean_return > at_least


@pytest.mark.parametrize("case", CASES)
def test_a_loaded_policy_carries_the_state_that_actors_store_and_that_the_learner_computes(case):
    state, rollout = trained(case)
    fragment, seen = rollout.collect(), SEEN[-9:-1]
    policy = Policy(state.policy_snapshot(), False, 0)
    actions = iter(fragment["action"])
    exploit = policy._acting.exploit
    policy._acting.exploit = lambda inputs: exploit(inputs) | {"action": next(actions)}
    update = state._learning._update
    for step, (observation, info, reward) in enumerate(seen):
        if reward is None:
            policy.reset()
        inputs = policy.inputs(observation, info)
        outputs = policy.module(inputs)
        np.testing.assert_allclose(outputs["memory"].detach(), fragment["memory"][step], atol=1e-5)
        value = policy.value(
            observation, info, action=5 + outputs["action"].item() if case == "dqn" else None
        )
        assert value == pytest.approx(outputs["value"].item(), rel=1e-4)
        if case != "dqn":
            learned = update.critics.features(inputs)[:, -4:].detach()
            np.testing.assert_allclose(learned, fragment["memory"][step, :, :4], atol=1e-5)
        # The memory never reads what only critics see, so acting may do without it.
        policy.act({key: one for key, one in observation.items() if key != "secret" or case != "sac"}, info)


@pytest.mark.parametrize("case", CASES)
def test_retracing_gives_the_probabilities_that_the_policy_acted_with(case):
    checkpoint = trained(case)[0].policy_snapshot()
    evaluate(checkpoint, 5, 0, True, None, record=Path("played"))
    evaluator = LoggedPolicyEvaluator(checkpoint, read_recording(Path("played"), lambda share: None), False)
    target = evaluator.target(np.random.default_rng(0), lambda share: None)
    np.testing.assert_allclose(target.log_ratio, 0, atol=2e-3)


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_draws_the_same_sequences_from_the_stored_states(case):
    def batches(learning):
        learning._restore_priorities()
        return learning._batches(learning._sampler.draw(range(9), 7), range(9))

    state, _ = trained(case)
    resumed = TrainState(
        *(state._config, state.spaces, Hardware("cpu", "eager"), state.snapshot()),
        lambda numbers, _: map(state.replay_store.block, numbers),
    )
    expected = batches(state._learning)
    assert expected["inputs/state/sequence/state/memory"].any()
    torch.testing.assert_close(batches(resumed._learning), expected)


@pytest.mark.parametrize("fits", [True, False])
def test_sequences_are_drawn_on_the_device_or_sent_to_it_and_only_errors_come_back(fits, monkeypatch):
    monkeypatch.setattr(allocation, "fits_device", lambda *_: fits)
    state, rollout = model_and_collector(
        *("env=Pendulum-v1", "algorithm=sac", "envs_per_actor=1", "network={hidden: [8], memory: 4}"),
        *(f"ddpg={REPLAY}", "ddpg.warmup_steps=28", "ddpg.replay_size=99", "ddpg.policy_delay=1"),
    )
    parts, fragments = state.parts, [rollout.collect() for _ in range(4)]
    with Traffic() as traffic:
        builder = InputBuilder(parts.views, parts.connectors)
        learning = parts.algorithm.learning(0, builder, Hardware("meta", "auto"))
        for fragment in fragments:
            traffic.clear()
            metrics = learning.update(learning.prepare(fragment), 0.5)
    assert metrics[UPDATES] == 1
    assert traffic.read_backs == ([] if fits else [7 * 4])
