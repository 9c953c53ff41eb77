"""A loaded policy's values, probabilities, batches and torch module."""

from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from builders import model_and_collector, resolve
from valued import SEEN, Watched

import distrl
from distrl.agent.policy import Policy
from distrl.checkpoint.directory import RunDirectory
from distrl.connectors import Connector
from distrl.connectors.inputs import InputBuilder
from distrl.core.interfaces import Hardware
from distrl.core.specs import CRITIC
from distrl.learner.state import TrainState

FIXTURES = Path(__file__).parents[1] / "fixtures"
PPO = "ppo.rollout_length=8 ppo.minibatch_size=8 ppo.epochs=2 ppo.learning_rate=0.05"
REPLAY = (
    "env_args.actions=box ddpg.warmup_steps=8 ddpg.batch_size=8 ddpg.replay_size=999 ddpg.rollout_length=8"
)
MEMORY = f"{PPO} network.memory=4 ppo.sequence_length=8"
CASES = {
    "masks": f"{PPO} env_args.masked=true",
    "critic keys": f"{PPO} network.shared=true critic_keys=secret",
    "memory": f"{MEMORY} critic_keys=secret env_args.actions=box",
    "shared memory": f"{MEMORY} network.shared=true env_args.actions=branches",
    "images": f"{PPO} env_args.camera=true views.obs=-1:0 network.encoder_width=8",
    "views": f"{PPO} views.obs=-2:0 views.reward=-1 views.action=-1 connectors=[valued:Smoothed]",
    "ddpg": f"algorithm=ddpg {REPLAY} ddpg.normalization=batch critic_keys=secret",
    "sac": f"algorithm=sac {REPLAY} views.obs=-1:0",
}


def trained(keys, updates=2, env="valued:Watched"):
    state, rollout = model_and_collector(
        f"env={env}", "envs_per_actor=1", "network.hidden=[8]", *keys.split(), mode="eager"
    )
    for _ in range(updates):
        state.update(rollout.collect())
        rollout.load(state.parameters)
    return state, rollout


def loaded(keys, updates=1, env="valued:Watched"):
    return Policy(trained(keys, updates, env)[0].policy_snapshot(), False, 0)


def observations(count, **arguments):
    env = Watched(**arguments)
    return [env.reset(seed=seed)[0] for seed in range(count)]


def stacked(listed):
    return {key: np.stack([one[key] for one in listed]) for key in listed[0]}


def test_ppos_values_are_the_discounted_returns_of_each_signal():
    keys = "gamma=0.5 rewards.bonus=1 ppo.rollout_length=24 ppo.epochs=8 ppo.learning_rate=0.01"
    policy = loaded(keys, 16, "valued:Stairs")
    assert policy.value([0, 1, 2]) == pytest.approx([175, 150, 100], rel=0.03)
    assert policy.value(0, signal="bonus") == pytest.approx(-7 * 1.75, rel=0.03)
    with pytest.raises(distrl.InputError, match=r"no reward signal 'bonsu'\. Did you mean 'bonus'"):
        policy.value(0, signal="bonsu")
    with pytest.raises(distrl.InputError, match="rates an observation, not an action"):
        policy.value(0, action=1)


@pytest.mark.slow
def test_q_values_are_the_discounted_returns_after_the_environments_own_action():
    keys = (
        "algorithm=td3 gamma=0.5 env_args.slope=20 network.hidden=[32] ddpg.warmup_steps=96 "
        "ddpg.batch_size=64 ddpg.tau=0.2 ddpg.learning_rate=0.01 ddpg.target_noise=0 ddpg.replay_size=999"
    )
    policy = loaded(keys, 24, "valued:Stairs")
    assert policy.value([2, 2, 2], action=[[2.5], [4], [6]]) == pytest.approx([70, 100, 140], rel=0.05)
    assert policy.value(1, action=[4]) == pytest.approx(100 + 70, rel=0.05)
    assert policy.value([0, 1, 2]) == pytest.approx([245, 210, 140], rel=0.05)
    with pytest.raises(distrl.InputError, match="action should have 1 finite number"):
        policy.value(0, action=[1, 2])


@torch.no_grad()
def learners_values(state, fragment):
    learning, parts = state._learning, state.parts
    steps = InputBuilder(parts.views, parts.connectors)(fragment).steps
    inputs, action = (
        {name: torch.tensor(one) for name, one in steps.items()},
        torch.tensor(fragment["action"][:, 0]),
    )
    if hasattr(learning, "_network"):
        values = learning._network(inputs, action, learning._length).values[:, 0]
        return values * learning._returns.std.item() + learning._returns.mean.item()
    critics = learning._update.critics
    features = torch.cat([critics.encoder(inputs), *([inputs[CRITIC]] if CRITIC in inputs else [])], 1)
    return torch.stack(critics([features, action], False)).amin(0)[:, 0] * learning._update.unit


@pytest.mark.parametrize("case", CASES)
def test_values_and_probabilities_along_episodes_are_those_of_training_however_often_one_asks(case):
    state, rollout = trained(CASES[case])
    is_ppo, rollout._acting.explore = "algorithm" not in CASES[case], rollout._acting.exploit
    if case == "ddpg":
        exploit = rollout._acting.exploit
        rollout._acting.explore = lambda inputs: exploit(inputs) | {"noise": np.zeros((1, 1), np.float32)}
    fragment, seen = rollout.collect(), SEEN[-9:-1]
    for checkpoint in (state.snapshot(), state.policy_snapshot()):
        policy, values = Policy(checkpoint, False, 0), []
        for step, (observation, info, reward) in enumerate(seen):
            if reward is None:
                policy.reset()
            other = seen[step - 1][0]
            values.append(policy.value(observation, reward=reward))
            both = policy.value([other, observation], reward=[0, reward or 0])
            assert both[1] == pytest.approx(values[-1], rel=1e-4) != both[0]
            outputs = policy.module(policy.inputs(observation, info, reward=reward))
            assert outputs["value"].item() == pytest.approx(values[-1], rel=1e-4)
            if is_ppo and case != "memory":
                chosen = np.ravel(fragment["action"][step, 0]).astype(int)
                shares = policy.probabilities(observation, info, reward=reward)
                shares = shares if isinstance(shares, tuple) else (shares,)
                product = np.prod([one[at] for one, at in zip(shares, chosen, strict=True)])
                assert np.log(product) == pytest.approx(fragment["log_prob"][step, 0], abs=1e-4)
            policy.act(observation, info, reward=reward)
        assert values == pytest.approx(learners_values(state, fragment).tolist(), rel=1e-4, abs=1e-3)


def test_with_a_known_model_q_is_the_reward_plus_the_value_of_what_follows():
    state = TrainState(*resolve("ddpg-capacity", "ddpg.replay_size=9999"), Hardware("cpu", "eager"), None)
    policy, update = Policy(state.snapshot(), False, 0), state._learning._update
    inputs = policy.inputs(belief := np.full(state.parts.views.inputs.acting["obs"].shape, 0.5))
    expected = torch.stack(update._values(inputs["obs"], policy.module(inputs)["action"])).min()
    assert policy.value(belief, action=policy.act(belief)) == pytest.approx(expected.item(), abs=1e-5)


def test_probabilities_are_the_frequencies_of_sampled_actions_and_zero_where_illegal():
    policy = Policy(trained(CASES["masks"])[0].policy_snapshot(), True, 0)
    (observation,), mask = observations(1), np.array([1, 0, 1])
    shares = policy.probabilities(observation, action_mask=mask)
    actions = policy.act_batch([observation] * 2000, {"action_mask": np.tile(mask, (2000, 1))})
    assert shares[1] == 0 and shares == pytest.approx(np.bincount(actions - 5) / 2000, abs=0.04)
    assert policy.probabilities(observation, action=7, action_mask=mask) == pytest.approx(shares[2])
    logits = policy.module(policy.inputs(observation, action_mask=mask))["logits"]
    assert logits.softmax(1)[0].tolist() == pytest.approx(shares, abs=1e-5)
    with pytest.raises(distrl.InputError, match=r"call policy.probabilities\(observation, info\)"):
        policy.probabilities(observation)
    with pytest.raises(distrl.InputError, match="holds 2, which is outside its space"):
        policy.probabilities(observation, action=2, action_mask=mask)


def test_a_continuous_actions_density_is_in_the_environments_units():
    policy, (observation,) = loaded(f"{PPO} env_args.actions=box"), observations(1)
    outputs = policy.module(policy.inputs(observation))
    normal = torch.distributions.Normal(4 + 2 * outputs["mean"].item(), 2 * outputs["std"].item())
    found = policy.probabilities([observation] * 3, action=[[3.0], [6.0], [7.0]])
    expected = [normal.log_prob(torch.tensor(3.0)).exp(), 1 - normal.cdf(torch.tensor(6.0)), 0]
    assert found == pytest.approx(list(map(float, expected)), rel=1e-4)
    with pytest.raises(distrl.InputError, match="continuous actions, which cannot be listed"):
        policy.probabilities(observation)


def test_a_batch_may_be_a_list_arrays_or_tensors():
    policy, listed = loaded(PPO), observations(3)
    each, arrays = [policy.value(one) for one in listed], stacked(listed)
    assert type(each[0]) is float
    for batch in (listed, arrays, {key: torch.tensor(one) for key, one in arrays.items()}):
        assert policy.value(batch) == pytest.approx(each, rel=1e-5)
        assert policy.act_batch(batch).tolist() == [policy.act(one) for one in listed]
        assert policy.probabilities(batch).shape == (3, 3)
    for wrong in (listed[0], [], {"place": arrays["place"]}, 5):
        with pytest.raises(distrl.InputError):
            policy.act_batch(wrong)


def test_three_observations_of_a_tuple_of_three_are_not_taken_for_its_columns():
    policy, listed = loaded(PPO, env="Blackjack-v1"), [(14, 1, 0), (20, 0, 1), (1, 1, 1)]
    each = [policy.value(one) for one in listed]
    for batch in (listed, np.array(listed), tuple(np.array(listed).T)):
        assert policy.value(batch) == pytest.approx(each, rel=1e-5)


@pytest.mark.parametrize("case", ["memory", "views"])
def test_act_batch_remembers_each_rows_episode_apart_from_act(case):
    checkpoint = trained(CASES[case], 1)[0].policy_snapshot()
    policy, singles = Policy(checkpoint, False, 0), [Policy(checkpoint, False, 0) for _ in range(3)]
    listed, rng = observations(24), np.random.default_rng(0)
    with pytest.raises(distrl.InputError, match="episode_starts=starts"):
        policy.act_batch(listed[:3])
    for step in range(8):
        rows, rewards = listed[3 * step : 3 * step + 3], rng.normal(30, 10, 3)
        starts = (rng.random(3) < 0.3) | (step == 0)
        for single in np.array(singles)[starts]:
            single.reset()
        policy.act(rows[0], reward=1)
        expected = [
            one.act(row, reward=reward) for one, row, reward in zip(singles, rows, rewards, strict=True)
        ]
        found = policy.act_batch(stacked(rows), rewards=rewards, episode_starts=starts)
        np.testing.assert_allclose(found, expected, rtol=1e-5)
    with pytest.raises(distrl.InputError, match="no 2 episodes under way"):
        policy.act_batch(listed[:2], episode_starts=[True, False])


def test_a_critic_that_lacks_its_keys_now_or_earlier_in_the_episode_gives_no_value():
    policy, (whole,) = loaded(CASES["memory"]), observations(1)
    with pytest.raises(distrl.InputError, match=r"observation\['secret'\] is missing"):
        policy.value({"place": whole["place"]})
    first = policy.value(whole)
    policy.act({"place": whole["place"]})
    with pytest.raises(distrl.InputError, match="an earlier observation lacked the critic_keys"):
        policy.value(whole)
    assert "value" not in policy.module(policy.inputs(whole))
    policy.reset()
    assert policy.value(whole) == first


def test_each_agent_has_its_own_value():
    policy = loaded(f"{MEMORY} ppo.minibatch_size=32 central_critic=false", env="lessons:Shifts")
    fresh = policy.value(3, agent="b")
    policy.act({"a": 1})
    values = policy.value({"a": 3, "b": 3})
    assert values["b"] == pytest.approx(fresh) != values["a"] == pytest.approx(policy.value(3, agent="a"))
    assert policy.probabilities({"a": 3}).keys() == {"a"}
    with pytest.raises(distrl.InputError, match=r"policy.value\(observation, agent=name\)"):
        policy.value(3)


def untrained_search(env, *keys):
    """With weights large enough to tell positions apart."""
    config, spaces = resolve(f"env={env}", "algorithm=alphazero", "network.hidden=[8]", *keys)
    checkpoint, rng = (
        TrainState(config, spaces, Hardware("cpu", "eager"), None).policy_snapshot(),
        np.random.default_rng(0),
    )
    weights = {name: rng.uniform(-0.5, 0.5, one.shape).astype("f") for name, one in checkpoint.policy.items()}
    return Policy(replace(checkpoint, policy=weights), False, 0)


def test_alphazeros_values_are_those_that_guide_its_search():
    policy, game = untrained_search("distrl/TicTacToe-v0"), gym.make("distrl/TicTacToe-v0").unwrapped
    game.reset()
    observation = game.step(4)[0]
    inputs = {name: one.numpy() for name, one in policy.inputs(observation).items()}
    assert policy.value(observation) == pytest.approx(policy._acting.predict(inputs, None)()[1][0], abs=1e-5)
    assert policy.probabilities(observation)[4] == 0

    policy, (observation,) = untrained_search("valued:Watched", "env_args.actions=branches"), observations(1)
    inputs = {name: one.numpy() for name, one in policy.inputs(observation).items()}
    logits, value = policy._acting.predict(inputs, np.array([[2.0, 7.0]]))()
    assert policy.value(observation, so_far=(2, 7)) == pytest.approx(value[0], abs=1e-5)
    joint = torch.tensor(logits[0, :6]).softmax(0).view(2, 3).numpy()
    first, second = policy.probabilities(observation)
    assert [*first, *second] == pytest.approx([*joint.sum(1), *joint.sum(0)], abs=1e-5)
    with pytest.raises(distrl.InputError, match=r"so_far=\(steps, episode_return\)"):
        policy.value(observation)


def test_a_users_algorithm_gives_values_if_it_has_the_method():
    policy, listed = loaded("algorithm=valued:Valued a2c.envs=1"), observations(2)
    logits = policy.module(policy.inputs(listed)).detach()
    assert policy.value(listed) == pytest.approx(logits.amax(1).tolist())
    assert policy.value(listed[0], action=6) == pytest.approx(logits[0, 1].item(), rel=1e-4)
    assert policy.probabilities(listed) == pytest.approx(logits.softmax(1).numpy(), rel=1e-5)
    policy.load_state_dict({name: 0 * one for name, one in policy.module.state_dict().items()})
    assert policy.value(listed[0]) == 0
    with pytest.raises(distrl.InputError, match=r"A2CActing has no value\(inputs, action\)"):
        loaded("algorithm=examples.a2c:A2C a2c.envs=1", 0).value(listed[0])


def test_the_module_has_gradients_and_changes_the_policy_only_when_loaded():
    policy, (observation,) = loaded(PPO), observations(1)
    before, random_state = policy.probabilities(observation), torch.get_rng_state()
    optimizer, wanted = torch.optim.SGD(policy.module.parameters(), 0.5), int(before.argmin())
    assert torch.equal(random_state, torch.get_rng_state())
    for _ in range(10):
        optimizer.zero_grad()
        outputs = policy.module(policy.inputs(observation))
        (outputs["value"].sum() * 1e-4 - outputs["logits"].log_softmax(1)[0, wanted]).backward()
        optimizer.step()
    assert (policy.probabilities(observation) == before).all()
    policy.load_state_dict(policy.module.state_dict())
    assert policy.act(observation) == 5 + wanted
    assert policy.value(observation) == pytest.approx(
        policy.module(policy.inputs(observation))["value"].item()
    )
    with pytest.raises(distrl.InputError, match="not a state_dict of this policy's module"):
        policy.load_state_dict({"weight": torch.zeros(1)})
    with pytest.raises(distrl.InputError, match=r"policy\.module\(policy\.inputs"):
        policy.module(torch.zeros(1, 3))


def test_actions_that_a_users_connector_changes_have_no_probabilities():
    class Reversed(Connector):
        def action(self, actions, carry):
            return 2 - actions

    policy = loaded(PPO, 0)
    policy.action_connectors.insert(0, Reversed())
    with pytest.raises(distrl.InputError, match="Reversed' changes what the network chooses"):
        policy.probabilities(observations(1))


def test_a_best_checkpoint_gives_values_unless_it_was_stored_without_a_critic():
    state, (observation,) = trained(PPO)[0], observations(1)
    directory, best = RunDirectory("run"), state.policy_snapshot()
    directory.path.mkdir()
    directory.save(state.snapshot())
    directory.save_best(best)
    file = next(Path("run/checkpoints").glob("step-*"))
    policies = distrl.load_policy("run", checkpoint="best"), distrl.load_policy(file)
    assert policies[0].value(observation) == policies[1].value(observation)
    directory.save_best(replace(best, critic={}))
    old = distrl.load_policy("run", checkpoint="best")
    assert old.module(old.inputs(observation)).keys() == {"logits"}
    with pytest.raises(distrl.InputError, match="safetensors holds no critic"):
        old.value(observation)


def test_a_run_of_the_oldest_format_gives_values():
    policy = distrl.load_policy(FIXTURES / "run-format-4-ppo")
    assert -16.3 / (1 - 0.99) < policy.value(np.float32([-1, 0, 0])) < 0  # the bounds of Pendulum's return
