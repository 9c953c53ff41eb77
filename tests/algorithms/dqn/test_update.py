"""DQN's update against a slow version that reads like the papers, and against values that are known."""

import itertools

import numpy as np
import pytest
import torch
from builders import model_and_collector, trained_here
from dataless import Traffic
from tabular import LEGAL, LEGAL_BY_BRANCH, optimal_q

from distrl.agent.policy import Policy
from distrl.algorithms.off_policy.quantiles import quantile_loss
from distrl.connectors.inputs import InputBuilder
from distrl.core.interfaces import UPDATES, Hardware
from distrl.core.parameters import section
from distrl.core.specs import MASK
from distrl.learner.state import TrainState

SMALL = (
    *("env=tabular:Table", "algorithm=dqn", "envs_per_actor=2", "network.hidden=[8]"),
    "dqn={warmup_steps: 8, batch_size: 6, updates_per_step: 0.1, learning_rate: 0.03, replay_size: 300}",
)
EVERYTHING = "dqn.quantiles=3", "dqn.prioritized=true", "rewards.steps=-20", "env_args.branches=true"


def trained(*keys, mode="eager"):
    state, rollout = model_and_collector(*SMALL, *keys, mode=mode)
    for _ in range(2):
        state.update(rollout.collect())
        rollout.load(state.parameters)
    return state, rollout


def slow_quantile_loss(quantiles, samples):
    total = 0
    for (index, quantile), sample in itertools.product(enumerate(quantiles), samples):
        level, error = (index + 0.5) / len(quantiles), sample - quantile
        huber = error**2 / 2 if abs(error) < 1 else abs(error) - 0.5
        total = total + 2 * abs(level - float(error < 0)) * huber
    return total / (len(quantiles) * len(samples))


def slow_network(weights, obs, settings):
    """One row's returns [action, signal, quantile], and its guess at the mask."""
    hidden = weights["layers.0.weight"] @ obs + weights["layers.0.bias"]
    hidden = (hidden - hidden.mean()) / np.sqrt(hidden.var() + 1e-5)
    hidden = np.maximum(hidden * weights["norms.0.weight"] + weights["norms.0.bias"], 0)
    heads, logits = np.split(weights["layers.1.weight"] @ hidden + weights["layers.1.bias"], [-4])
    heads = heads.reshape(-1, 2, settings.quantiles)
    return heads[0] + heads[1:] - heads[1:].mean(0) if settings.dueling else heads, logits > 0


def test_the_quantile_loss_and_its_gradient_are_those_of_the_formula():
    generator = torch.Generator().manual_seed(0)
    quantiles, samples = (2 * torch.randn(size, generator=generator) for size in (5, 7))
    losses = [one(quantiles.requires_grad_(), samples) for one in (quantile_loss, slow_quantile_loss)]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, quantiles) for loss in losses))


@pytest.mark.parametrize(("double", "dueling", "quantiles"), [(True, True, 3), (False, False, 1)])
def test_errors_and_the_loss_are_those_of_a_loop_over_the_rows(double, dueling, quantiles):
    keys = f"dqn.double={double}", f"dqn.dueling={dueling}", f"dqn.quantiles={quantiles}"
    state, _ = trained(*keys, "rewards.steps=-20", "dqn.prioritized=true", "dqn.batch_size=24")
    learning, settings = state._learning, state._learning._settings
    online, target = (section(f"q/{name}", learning.state()) for name in ("weights", "target"))
    units = np.array([scale.unit for scale in learning._sampler.scales.values()])
    columns = learning._batches(learning._sampler.draw(range(1), 24), range(1))
    errors, losses = [], []
    for index in range(24):
        row = {name: one[index].numpy() for name, one in columns.items()}
        following, mask = row["next_inputs/obs"], row[f"next_inputs/{MASK}"]
        choosing, guess = slow_network(online if double else target, following, settings)
        legal = np.flatnonzero(mask if mask.any() else guess)
        best = max(legal, key=lambda action: choosing[action].mean(1) @ (units * [1, -20]))
        returns = slow_network(target, following, settings)[0][best]
        wanted = row["reward"][:, None] + row["discount"][:, None] * returns
        predicted = slow_network(online, row["inputs/obs"], settings)[0][row["action"]]
        errors.append(np.abs(predicted.mean(1) - wanted.mean(1)).sum())
        squares = (predicted - wanted) ** 2 / 2
        loss = sum(map(slow_quantile_loss, predicted, wanted)) if quantiles > 1 else squares.sum()
        losses.append(row["importance"] * loss)
    np.testing.assert_allclose(learning._update.train(columns, True), errors, 1e-4, 1e-5)
    assert learning._update.mean_metrics(range(1))["critic_loss"] == pytest.approx(np.mean(losses), 1e-4)


def test_a_batch_has_the_mask_of_each_next_state_that_a_step_was_taken_from():
    learning = trained("dqn.n_step=2")[0]._learning
    steps = learning._sampler.transitions(learning._sampler.draw(range(1), 200))
    masks, states = steps.next_inputs[MASK].numpy(), steps.next_inputs["obs"].argmax(1).numpy()
    is_known = masks.any(1)
    assert 0 < is_known.mean() < 1
    np.testing.assert_equal(masks[is_known], LEGAL[states[is_known]])
    np.testing.assert_equal(steps.inputs[MASK].numpy(), LEGAL[steps.inputs["obs"].argmax(1)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_args", "more"),
    [
        ({"limit": 1}, {}),  # so that no next state's mask is known
        ({"branches": True}, {"quantiles": 4, "prioritized": True, "tau": 1, "target_period": 32}),
    ],
)
def test_the_optimal_values_are_learned_from_random_legal_actions(env_args, more):
    dqn = {"warmup_steps": 128, "epsilon": 1, "n_step": 1, "batch_size": 32, "tau": 0.05}
    dqn |= {"learning_rate": {"start": 0.01, "end": 0}, **more}
    keys = {"env_args": env_args, "gamma": 0.7, "steps": 3000, "network": {"hidden": [32]}, "dqn": dqn}
    policy = Policy(trained_here(env="tabular:Table", algorithm="dqn", **keys), False, 0)
    expected, has_branches = optimal_q(0.7), "branches" in env_args
    for state, mask in enumerate(LEGAL_BY_BRANCH if has_branches else LEGAL):
        for number in np.flatnonzero(LEGAL[state]):
            action = np.array(divmod(number, 2)) if has_branches else number
            value = policy.value(state, action=action, action_mask=mask)
            assert value == pytest.approx(expected[state, number], rel=0.02)
        best = expected[state, LEGAL[state]].max()
        assert policy.value(state, action_mask=mask) == pytest.approx(best, rel=0.02)


def test_the_target_network_moves_only_at_the_end_of_each_period():
    learning = trained("dqn.tau=1", "dqn.target_period=3")[0]._learning
    is_copy = []
    for _ in range(6):
        learning._learn(1)
        state = learning.state()
        is_copy.append(np.array_equal(*(state[f"q/{one}/layers.0.weight"] for one in ("weights", "target"))))
    assert learning._updates == 11 and is_copy == [True, False, False] * 2


def test_actors_get_the_trained_networks_mean_values_in_the_units_of_the_rewards():
    state, _ = trained(*EVERYTHING)
    network, policy = state._learning._update.network, Policy(state.policy_snapshot(), False, 0)
    units = [scale.unit for scale in state._learning._sampler.scales.values()]
    inputs = policy.inputs(1, action_mask=LEGAL_BY_BRANCH[1])
    expected = network.returns(network.step(inputs)[0])[0].detach().numpy().mean(2) * units
    outputs = {name: one[0].detach().numpy() for name, one in policy.module(inputs).items()}
    scores = np.where(LEGAL[1], expected @ [1, -20], -np.inf)
    np.testing.assert_allclose(outputs["q"], scores, 1e-4)
    np.testing.assert_allclose(outputs["value"], expected[scores.argmax()], 1e-4)
    np.testing.assert_equal(outputs["action"], divmod(scores.argmax(), 2))
    np.testing.assert_equal(policy.act(1, action_mask=LEGAL_BY_BRANCH[1]), outputs["action"])
    value = policy.value(1, action=np.array([1, 0]), signal="steps", action_mask=LEGAL_BY_BRANCH[1])
    assert value == pytest.approx(expected[2, 1], 1e-4)


def test_values_stay_the_same_when_the_unit_of_the_rewards_grows():
    state, rollout = trained(*EVERYTHING, "dqn.learning_rate=0")
    learning, fragment = state._learning, rollout.collect()
    before, unit = learning.weights().named(), learning._update.unit
    for _ in range(20):
        learning._scale_rewards(fragment.with_rewards({"reward": 50 * fragment["reward"]}))
    assert learning._update.unit > 20 * unit
    for name, one in learning.weights().named().items():
        np.testing.assert_allclose(one, before[name], 1e-4, 1e-5, err_msg=name)


def test_a_resumed_run_makes_the_same_updates():
    state, _ = trained(*EVERYTHING)
    resumed = TrainState(
        *(state._config, state.spaces, Hardware("cpu", "eager"), state.snapshot()),
        lambda numbers, _: map(state.replay_store.block, numbers),
    )
    for learning in (state._learning, resumed._learning):
        learning._restore_priorities()
        learning._update.set_progress(0.5)
        assert learning._learn(3)
    np.testing.assert_equal(resumed.snapshot().learning, state.snapshot().learning)


def test_the_native_step_learns_what_the_eager_one_does(needs_compiler):
    eager, native = (trained(*EVERYTHING, mode=mode)[0] for mode in ("eager", "native"))
    assert native._learning._steps.is_native
    np.testing.assert_allclose(native.parameters.weights.flat, eager.parameters.weights.flat, 1e-2, 1e-2)


def test_on_a_device_an_update_reads_nothing_back():
    state, rollout = model_and_collector(*SMALL, *EVERYTHING, "dqn.n_step=1", "dqn.updates_per_step=0.04")
    parts, fragments = state.parts, [rollout.collect() for _ in range(2)]
    with Traffic() as traffic:
        builder = InputBuilder(parts.views, parts.connectors)
        learning = parts.algorithm.learning(0, builder, Hardware("meta", "auto"))
        for fragment in fragments:
            traffic.clear()
            metrics = learning.update(learning.prepare(fragment), 0.5)
    assert metrics[UPDATES] == 2 and metrics["critic_loss"].is_meta
    assert not traffic.read_backs
