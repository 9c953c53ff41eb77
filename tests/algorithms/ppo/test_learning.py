import numpy as np
import pytest
import torch
from builders import model_and_collector, random_fragment, resolve, state_and_rollout, train_for
from torch import distributions

from distrl.agent.spec import AgentSpec
from distrl.algorithms.ppo.advantages import advantages
from distrl.algorithms.ppo.loss import reference_loss
from distrl.compute.device import shuffled
from distrl.connectors.inputs import InputBuilder
from distrl.core.fragment import Fragment
from distrl.core.interfaces import Hardware
from distrl.core.parameters import section

SMALL = ("envs_per_actor=4", "ppo.rollout_length=16", "ppo.minibatch_size=32", "ppo.epochs=3")


def learning_for(*arguments, mode="traced", device="cpu"):
    config, spaces = resolve("actors=1", *arguments)
    parts = AgentSpec(config.model_copy(update={"normalize_observations": False}), spaces)
    return parts.algorithm.learning(0, InputBuilder(parts.views, parts.connectors), Hardware(device, mode))


def weights_of(learning):
    return section("weights", learning.state())


def plain_ppo(weights, batch, device):
    """The same update from textbook parts: torch.distributions, the paper's clip, torch.optim."""
    w = {name: torch.tensor(value, requires_grad=True) for name, value in weights.items()}

    def net(name, x):
        for layer in range(3):
            x = (x.tanh() if layer else x) @ w[f"{name}.layers.{layer}.weight"].T + w[
                f"{name}.layers.{layer}.bias"
            ]
        return x

    def policy(x):
        if "distribution.log_std" not in w:
            return distributions.Categorical(logits=net("policy", x))
        return distributions.Independent(
            distributions.Normal(net("policy", x), w["distribution.log_std"].exp()), 1
        )

    obs, action, behavior = (
        torch.tensor(a).flatten(0, 1) for a in (batch["obs"][:-1], batch["action"], batch["log_prob"])
    )
    with torch.no_grad():
        values, finals = (
            net("critic", torch.tensor(batch[name]))[..., 0].numpy() for name in ("obs", "final_obs")
        )
        advantage = torch.tensor(advantages(batch, values, finals, 0.99, 0.95)).flatten()
        old_value = torch.tensor(values[:-1]).flatten()
        returns = advantage + old_value
        target = (returns - returns.mean()) / returns.std(correction=0)
        advantage = (advantage - advantage.mean()) / advantage.std(correction=0)
        proximal = policy(obs).log_prob(action)
    adam, rng = torch.optim.Adam(w.values(), 3e-3, eps=1e-5), np.random.default_rng(0)
    for _ in range(3):
        for rows in shuffled(torch.arange(64, device=device), int(rng.integers(2**62))).cpu().view(2, 32):
            ratio = (policy(obs[rows]).log_prob(action[rows]) - proximal[rows]).exp()
            surrogate = torch.min(ratio * advantage[rows], ratio.clamp(0.98, 1.02) * advantage[rows])
            value = net("critic", obs[rows])[:, 0]
            held = old_value[rows] + (value - old_value[rows]).clamp(-0.3, 0.3)
            loss = (
                -((proximal - behavior)[rows].exp().clamp(max=4) * surrogate).mean()
                + 0.7 * 0.5 * torch.max((value - target[rows]) ** 2, (held - target[rows]) ** 2).mean()
                - 0.05 * policy(obs[rows]).entropy().mean()
            )
            if "distribution.log_std" in w:
                means = net("policy", obs[rows])
                loss += 0.3 * (means - means.clamp(-0.7, 0.7)).square().mean()
            adam.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(w.values(), 0.5)
            adam.step()
    return {name: value.detach().numpy() for name, value in w.items()}


ENVS = "CartPole-v1", "Pendulum-v1"


def assert_updates_as_plain_ppo(env, mode, is_native, device="cpu"):
    keys = (
        *(f"env={env}", "vectorize=false", "env_args.max_episode_steps=11", *SMALL, "gamma=0.99"),
        "ppo={learning_rate: 3e-3, clip_range: 0.02, entropy_weight: 0.05, value_clip: 0.3}",
        *("ppo.gae_lambda=0.95", "ppo.value_weight=0.7", "ppo.clip_critic_apart=false"),
        "ppo.bounds_weight=0.3",
    )
    batch = model_and_collector(*keys)[1].collect()
    batch["log_prob"][:] += np.random.default_rng(0).normal(0, 1, (16, 4))  # as if it lagged
    batch["reward"][:] = np.random.default_rng(1).normal(0, 1, (16, 4)).clip(-1, 1)  # so their unit is 1
    learning = learning_for(*keys, mode=mode, device=device)
    if env == "Pendulum-v1":  # so that about half of the means lie beyond a bound
        learning._trainer.parameters.tensors()["policy.layers.2.bias"].fill_(0.7)
    expected = plain_ppo(weights_of(learning), batch, device)
    metrics = learning.update(batch, 0.0)
    assert metrics["native_step"] == is_native
    assert 0.05 < metrics["clip_fraction"] < 0.95
    for name, value in weights_of(learning).items():
        np.testing.assert_allclose(value, expected[name], atol=3e-5, err_msg=name)
    return learning, batch


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize(
    ("mode", "device"),
    [("eager", "cpu"), ("traced", "cpu"), pytest.param("auto", "cuda", marks=pytest.mark.gpu)],
)
def test_an_update_equals_plain_eager_ppo(env, mode, device):
    assert_updates_as_plain_ppo(env, mode, mode == "auto", device)


@pytest.mark.parametrize("env", ENVS)
def test_a_native_update_equals_plain_eager_ppo(env, needs_compiler):
    assert_updates_as_plain_ppo(env, "native", is_native=True)


def test_lagged_data_moves_the_policy_along_the_true_gradient():
    """Three arms pay 0, 1 and 3. Uniform play averages 4/3, so arm 1 should lose probability.

    The actors mostly pulled arm 0, and against their mean of 0.4 arm 1 looks good.
    """
    pulls = np.repeat([0, 1, 2], [160, 20, 20])[None]
    batch = Fragment(
        0,
        {
            "obs": np.zeros((2, 200, 6), np.float32),
            "action": pulls,
            "log_prob": np.log(np.float32([0.8, 0.1, 0.1]))[pulls],
            "reward": np.float32([0, 1, 3])[pulls],
            "terminated": np.ones((1, 200), bool),
            "truncated": np.zeros((1, 200), bool),
            "valid": np.ones((1, 200), bool),
            "final_obs": np.zeros((200, 6), np.float32),
            "episode_length": np.ones(200, np.int64),
        },
    )
    learning = learning_for("env=Acrobot-v1", "envs_per_actor=200", "ppo.rollout_length=1", "ppo.epochs=1")
    learning.update(batch, 0.0)
    gradient = section("adam_mean", learning.state())["policy.layers.2.bias"]
    np.testing.assert_allclose(-gradient / np.abs(gradient).max(), np.array([-4, -1, 5]) / 5, atol=1e-3)


def test_rows_that_only_reset_an_environment_teach_nothing():
    results = []
    for filler in (0.0, 3.0):
        batch = random_fragment(np.random.default_rng(0), 16, 4)
        phantom = np.vstack([np.zeros((1, 4), bool), batch.done[:-1]]) & ~batch.done
        batch["valid"][phantom] = False
        batch["reward"][phantom] = batch["log_prob"][phantom] = batch["obs"][:-1][phantom] = filler
        learning = learning_for("env=CartPole-v1", *SMALL)
        learning.update(batch, 0.0)
        results.append(learning.state())
    assert phantom.any()
    np.testing.assert_equal(*results)


def test_an_abandoned_episode_learns_nothing_from_the_steps_after_it():
    results = []
    for filler in (0.0, 3.0):
        batch = random_fragment(np.random.default_rng(0), 16, 4)
        row = int(np.flatnonzero(~batch.done.any(1))[-1])
        batch["valid"][row], batch["reward"][row] = False, filler
        learning = learning_for("env=CartPole-v1", *SMALL)
        learning.update(batch, 0.0)
        results.append(learning.state())
    assert row > 0
    np.testing.assert_equal(*results)


def test_the_kl_stop_ends_an_update_early():
    batch = random_fragment(np.random.default_rng(0), 16, 4)
    for target, epochs in (("1e-9", 1), ("10", 3)):
        learning = learning_for("env=CartPole-v1", *SMALL, f"ppo.target_kl={target}")
        assert learning.update(batch, 0.0)["epochs"] == epochs


def test_the_value_clip_does_not_bind_before_the_critic_has_moved():
    keys = ("env=Pendulum-v1", *SMALL, "ppo.learning_rate=0")
    batch = model_and_collector(*keys)[1].collect()
    plain, clipped = learning_for(*keys), learning_for(*keys, "ppo.value_clip=0.01")
    for _ in range(3):
        assert clipped.update(batch, 0)["value_loss"] == pytest.approx(plain.update(batch, 0)["value_loss"])


@pytest.mark.parametrize("floor", [0, 0.01, 10])
@pytest.mark.parametrize("weight", [1, 30])
def test_advantages_are_scaled_by_their_deviation_but_by_no_less_than_the_floor(floor, weight):
    """With gamma=0 a return is its reward, and a critic that says 0 makes that the advantage too."""
    keys = "env=CartPole-v1", *SMALL, "gamma=0", f"ppo.advantage_floor={floor}", f"rewards.env={weight}"
    learning = learning_for(*keys, mode="eager")
    state = learning.state()
    learning.load(state | {name: 0 * one for name, one in state.items() if name.startswith("weights/")})
    learning.update(random_fragment(np.random.default_rng(0), 16, 4), 0.0)
    assert learning._targets[1].std(correction=0) == pytest.approx(1 / max(floor, 1), rel=0.1)


def test_without_the_returns_deviation_tiny_advantages_are_still_standardised():
    learning = learning_for("env=CartPole-v1", *SMALL, "ppo.normalize_returns=false", mode="eager")
    state, batch = learning.state(), random_fragment(np.random.default_rng(0), 16, 4)
    learning.load(state | {name: 0 * one for name, one in state.items() if name.startswith("weights/")})
    batch["reward"][:] *= 1e-3
    learning.update(batch, 0.0)
    assert learning._targets[1].std(correction=0) == pytest.approx(1, rel=0.1)


def test_the_reference_penalty_has_the_value_and_gradient_of_the_kl_divergence():
    logits = torch.tensor([0.3, -1.0, 2.0], requires_grad=True)
    old, reference = torch.tensor([0.5, 0.2, 0.3]), distributions.Categorical(torch.tensor([0.1, 0.6, 0.3]))
    policy = distributions.Categorical(logits=logits)
    found = (old * reference_loss(policy.probs / old, policy.logits, reference.logits)).sum()
    expected = distributions.kl_divergence(policy, reference)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(one, logits, retain_graph=True) for one in (found, expected))
    )


def test_a_reference_policy_holds_the_policy_back_until_it_is_renewed_and_is_restored():
    def entropy_after(*keys):
        state, rollout = state_and_rollout(
            "env=team_envs:Duel", "self_play=false", "ppo.learning_rate=0.01", *SMALL, *keys
        )
        return train_for(25, state, rollout)["entropy"], state._learning

    held, learning = entropy_after("ppo.reference_weight=5", "ppo.reference_every=100")
    assert held > 1.5 > 0.5 > entropy_after("ppo.reference_weight=5", "ppo.reference_every=1")[0]
    other = entropy_after("ppo.reference_weight=5", "seed=1")[1]
    other.load(learning.state())
    np.testing.assert_equal(section("reference", other.state()), section("reference", learning.state()))
