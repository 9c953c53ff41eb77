import math

import numpy as np
import pytest
import torch
from builders import model_and_collector, resolve

from distrl import InputError
from distrl.agent.policy import Policy
from distrl.algorithms.alphazero.loss import alphazero_losses
from distrl.core.interfaces import Hardware
from distrl.learner.state import TrainState
from distrl.replay.buffer import STEP

SMALL = (
    *("algorithm=alphazero", "envs_per_actor=8", "network.hidden=[32]", "alphazero.simulations=8"),
    *("alphazero.batch_size=32", "alphazero.warmup_steps=0", "alphazero.updates_per_step=0.125"),
)
PACKING = "env=distrl/BinPacking-v0", "env_args={side: 5, items: 4}"


def trained(*arguments, fragments, **hardware):
    model, rollout = model_and_collector(*SMALL, *arguments, **hardware)
    history = []
    for _ in range(fragments):
        rollout.load(model.parameters)
        history.append((fragment := rollout.collect(), model.update(fragment)))
    return model, rollout, history


def test_the_losses_of_a_worked_example():
    logits, policy = torch.tensor([[0.0, math.log(3)]]), torch.tensor([[0.5, 0.5]])
    losses = alphazero_losses(logits, torch.tensor([0.5]), policy, torch.tensor([-1.0]), 2.0)
    entropy = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    cross_entropy = -math.log(0.25 * 0.75) / 2
    assert [float(one) for one in losses] == pytest.approx(
        [cross_entropy + 4.5, cross_entropy, 2.25, entropy]
    )


@pytest.mark.parametrize(
    ("env", "gamma", "trace", "random_moves"),
    [("distrl/TicTacToe-v0", 1, 1, 0), ("CartPole-v1", 0.9, 1, 0), ("openspiel:mancala", 0.99, 0.7, 0.2)],
)
def test_a_value_target_is_the_outcome_from_that_step_on(env, gamma, trace, random_moves):
    keys = f"gamma={gamma}", f"alphazero.value_lambda={trace}", f"alphazero.random_moves={random_moves}"
    model, _, history = trained(
        f"env={env}", *keys, "alphazero.warmup_steps=10000", fragments=8, mode="eager"
    )
    names = "reward", "search_value", "is_random", "terminated"
    reward, searched, is_random, ended = (np.concatenate([one[name] for one, _ in history]) for name in names)

    def target(t, env):
        if is_random[t, env] or (t + 1 == len(reward) and not ended[t, env]):
            return searched[t, env]
        if ended[t, env]:
            return reward[t, env]
        return reward[t, env] + gamma * (trace * target(t + 1, env) + (1 - trace) * searched[t + 1, env])

    buffer = model._learning._buffer
    steps = buffer.columns["kind"] == STEP
    stored = sorted(zip(buffer.columns["search_value"][steps], buffer.columns["target"][steps], strict=True))
    expected = sorted((searched[at], target(*at)) for at in np.ndindex(reward.shape))
    assert ended.any()
    np.testing.assert_allclose(stored, expected, atol=1e-5)


def test_a_drawn_position_and_its_policy_go_through_the_same_symmetry():
    model, _, _ = trained("env=distrl/TicTacToe-v0", fragments=1, mode="eager")
    policy, _, board, _ = model._learning._draw(np.random.default_rng(0), 16)
    assert not (policy * (board[:, :9] + board[:, 9:])).any()
    assert len(board.unique(dim=0)) > 2 * 64  # more than the replay holds


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_values_of_any_scale_are_learned(scale):
    keys = (
        "env=searched_envs:Corridor",
        f"env_args.scale={scale}",
        "gamma=0.9",
        "alphazero.learning_rate=0.01",
    )
    model, _, history = trained(*keys, "alphazero.simulations=16", "alphazero.replay_size=400", fragments=16)
    last, metrics = history[-1]
    assert np.median(last["search_value"][last["so_far"][..., 0] == 0]) / scale == pytest.approx(
        3 * 0.9, rel=0.15
    )
    assert Policy(model.policy_snapshot(), False, 0).act(np.zeros(1)) == 6
    assert float(metrics["total_loss"]) == pytest.approx(
        float(metrics["policy_loss"] + metrics["value_loss"]), rel=1e-4
    )


@pytest.mark.parametrize(("column", "at"), [("reward", 0), ("reward", 10), ("search_value", 10)])
def test_one_outlier_reward_does_no_lasting_harm(column, at):
    """One in a simulated step reaches the learner as the search's value. The first may be the outlier."""
    keys = "gamma=0.9", "alphazero.learning_rate=0.01", "alphazero.simulations=16"
    model, rollout = model_and_collector(*SMALL, "env=searched_envs:Corridor", *keys)
    for number in range(24):
        rollout.load(model.parameters)
        fragment = rollout.collect()
        if number == at:
            fragment["reward"][:] *= bool(at)
            fragment[column][-1, fragment["terminated"][-1].argmin()] = -1e9
        model.update(fragment)
    starts = fragment["search_value"][fragment["so_far"][..., 0] == 0]
    assert np.median(starts) == pytest.approx(3 * 0.9, rel=0.15)
    assert model.parameters.weights.named()["value_moments"][1] < 3


def test_rewards_of_another_scale_give_the_same_run():
    def run(scale):
        keys = "env=searched_envs:Corridor", f"env_args.scale={scale}"
        *_, (last, metrics) = trained(*keys, fragments=4, mode="eager")[2]
        return [*last["policy"].ravel(), *last["search_value"].ravel() / scale, float(metrics["value_loss"])]

    np.testing.assert_allclose(run(2.0**-30), run(2.0**30), rtol=1e-5)


def test_random_play_primes_the_ranks_and_the_threshold_reaches_actors_and_checkpoints():
    keys = *PACKING, "alphazero.ranked_rewards={priming_episodes: 30, episodes: 40, best_return: 1}"
    model, _, history = trained(*keys, fragments=3, mode="eager")
    assert [fragment["is_random"].all() for fragment, _ in history] == [True, True, False]
    assert [metrics["replay_size"] > 0 for _, metrics in history] == [False, False, True]
    returns = np.concatenate([fragment["episode_return"] for fragment, _ in history])
    threshold = np.sort(returns[-40:])[29]
    assert model.parameters.weights.named()["ranked_threshold"] == np.float32(threshold)
    buffer = model._learning._buffer
    assert set(buffer.columns["target"][buffer.columns["kind"] == STEP]) == {-1, 1}

    stored = model.snapshot()
    resumed = TrainState(stored.config, stored.spaces, Hardware("cpu", "eager"), stored)
    np.testing.assert_array_equal(resumed.parameters.weights.flat, model.parameters.weights.flat)
    np.testing.assert_array_equal(resumed.snapshot().learning["ranking/returns"], returns[-40:])


def test_ranked_rewards_stop_a_run_in_which_no_episode_ends():
    keys = "env=CartPole-v1", "alphazero.ranked_rewards=true", "alphazero.rollout_length=2"
    model, rollout, _ = trained(*keys, fragments=1, mode="eager")
    (fragment := rollout.collect())["so_far"][..., 0] += 4000
    with pytest.raises(InputError, match="No episode has ended within 4,000 steps"):
        model.update(fragment)


def test_in_training_a_subtree_is_kept_unless_the_environment_is_random():
    def visits(*keys):
        _, rollout, _ = trained(*keys, "alphazero.search=puct", fragments=1, mode="eager")
        shares = rollout.collect()["policy"]
        return np.allclose(shares * 8, (shares * 8).round())

    assert not visits("env=CartPole-v1")
    assert visits("env=CartPole-v1", "alphazero.reuse_subtree=false")
    assert visits("env=searched_envs:coins")


@pytest.mark.parametrize("keys", [("env=distrl/ConnectFour-v0",), PACKING])
@pytest.mark.parametrize(
    ("mode", "device"), [("traced", "cpu"), pytest.param("auto", "cuda", marks=pytest.mark.gpu)]
)
def test_the_update_is_one_graph_that_equals_eager_torch(keys, mode, device):
    eager, _, history = trained(*keys, fragments=2, mode="eager")
    compiled, _ = model_and_collector(*SMALL, *keys, mode=mode, device=device)
    for fragment, _ in history:
        compiled.update(fragment)
    assert compiled._learning._trainer.step.form in ("traced", "cuda-graph")
    np.testing.assert_allclose(compiled.parameters.weights.flat, eager.parameters.weights.flat, atol=1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("env=Pendulum-v1", "needs discrete actions"),
        ("env=CartPole-v1 views.obs=-3:0", "takes no views"),
        ("env=CartPole-v1 network.memory=8", "no network.memory"),
        ("env=CartPole-v1 connectors=clip_reward", "own reward"),
        ("env=CartPole-v1 alphazero.dirichlet_alpha=0.3", "set alphazero.search=puct"),
        ("env=CartPole-v1 eval_opponent=random", "Remove eval_opponent"),
        ("env=CartPole-v1 alphazero.simulations=1e5 envs_per_actor=512", "trees would take"),
        ("env=distrl/TicTacToe-v0 alphazero.ranked_rewards=true", "for one player"),
        ("env=distrl/TicTacToe-v0 stop_return=0", "Remove stop_return"),
        ("env=distrl/TicTacToe-v0 eval_opponent=rolout", "should be random, rollout"),
        ("env=distrl/TicTacToe-v0 env_args.max_episode_steps=3", "the wrapper TimeLimit"),
    ],
)
def test_what_it_cannot_do_is_refused_with_the_fix(keys, message):
    with pytest.raises(InputError, match=message):
        resolve("algorithm=alphazero", *keys.split())
