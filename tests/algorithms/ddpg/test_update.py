"""The update against the papers' algorithms, written with torch.nn, torch.distributions and torch.optim."""

import copy
import itertools

import numpy as np
import pytest
import torch
from builders import model_and_collector, resolve
from torch import distributions, nn

from distrl.agent.spec import AgentSpec
from distrl.algorithms.ddpg.loss import squashed_sample
from distrl.algorithms.ddpg.update import DDPGUpdate
from distrl.compute.device import computing_on
from distrl.core.parameters import section
from distrl.replay.sampler import Transitions

SMALL = ("env=Pendulum-v1", "network.hidden=[16, 8]", "ddpg.batch_size=32", "ddpg.tau=0.1")
OPTIONS = "ddpg={dropout: 0.2, relu_bias: true, critic_towers: true, critic_weight_norm: true}"
CONTINUING = "ddpg.continuing={pessimism: -0.5, entropy_change: -3, early_entropy: 1}"
RATE = 3e-3


class Gain(nn.Module):
    def forward(self, x):
        return 4 * x


def plain_network(dense, normalization):
    layers = []
    for layer in dense.hidden:
        norms = {
            "none": nn.Identity,
            "layer": nn.LayerNorm,
            "batch": lambda n: nn.BatchNorm1d(n, momentum=0.01),
        }
        layers += [copy.deepcopy(layer.linear), norms[normalization](layer.linear.out_features), nn.ReLU()]
    return nn.Sequential(*layers, copy.deepcopy(dense.last))


class Textbook:
    def __init__(self, update, algorithm, normalization, optimizer, has_sac_defaults):
        self.algorithm, self.has_sac_defaults = algorithm, has_sac_defaults
        self.pessimism, self.target_entropy = 1.0, -0.7
        self.policy = plain_network(update.policy.dense, normalization)
        self.critics = nn.ModuleList(plain_network(one.dense, normalization) for one in update.critics.each)
        if has_sac_defaults:
            self.critics = nn.ModuleList(one.append(Gain()) for one in self.critics)
        self.target_policy, self.target_critics = copy.deepcopy((self.policy.eval(), self.critics.eval()))
        self.log_alpha = torch.tensor(0.3).log().requires_grad_()
        kind = torch.optim.SGD if optimizer == "sgd" else torch.optim.Adam
        self.policy_optimizer, self.critic_optimizer = (
            kind(n.parameters(), RATE) for n in (self.policy, self.critics)
        )
        self.alpha_optimizer = torch.optim.Adam([self.log_alpha], RATE)

    def act(self, policy, obs):
        if self.algorithm != "sac":
            return policy(obs).tanh(), torch.zeros(len(obs), 1)
        mean, log_std = policy(obs).chunk(2, 1)
        squashed = distributions.TransformedDistribution(
            distributions.Normal(mean, log_std.exp()), distributions.TanhTransform(cache_size=1)
        )
        action = squashed.rsample()
        return action, squashed.log_prob(action)

    def joined(self, obs, action):
        return torch.cat([obs, action * (1.7 if self.has_sac_defaults else 1)], 1)  # about sqrt(3 / 1)

    def step(self, batch, with_policy):
        obs, following, alpha = batch.inputs["obs"], batch.next_inputs["obs"], self.log_alpha.detach().exp()

        def values(critics, obs, action):
            return torch.stack([critic(self.joined(obs, action)) for critic in critics])

        def combined(q):
            return self.pessimism * q.amin(0) + (1 - self.pessimism) * q.mean(0)

        def descend(optimizer, loss, networks=()):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            for linear in (layer for one in networks for layer in one[:6:3] if self.has_sac_defaults):
                linear.weight.data = nn.functional.normalize(linear.weight.data)

        with torch.no_grad():
            action, log_prob = self.act(
                self.policy if self.algorithm == "sac" else self.target_policy, following
            )
            if self.algorithm == "td3":
                action = (action + (0.2 * torch.randn_like(action)).clamp(-0.5, 0.5)).clamp(-1, 1)
            later = combined(values(self.target_critics, following, action)) - alpha * log_prob
        errors = values(self.critics.train(), obs, batch.action) - (batch.reward + batch.discount * later)
        descend(self.critic_optimizer, errors.square().mean(), self.critics)
        for critic in (*self.critics, *self.target_critics) if self.has_sac_defaults else ():
            critic[-2].bias.data -= 0.05 * errors.detach().mean() / 4
        if not with_policy:
            return
        action, log_prob = self.act(self.policy.train(), obs)
        q = values(self.critics.eval(), obs, action)
        descend(
            self.policy_optimizer,
            (alpha * log_prob - (combined(q) if self.algorithm == "sac" else q[0])).mean(),
            [self.policy],
        )
        descend(self.alpha_optimizer, -(self.log_alpha * (log_prob.detach() + self.target_entropy)).mean())
        self.policy.eval()
        for target, source in ((self.target_policy, self.policy), (self.target_critics, self.critics)):
            for name, tensor in target.state_dict().items():
                if tensor.is_floating_point():
                    tensor.lerp_(source.state_dict()[name], 0.1)


@pytest.mark.parametrize(
    ("algorithm", "normalization", "optimizer", "is_continuing"),
    [
        *itertools.product(["ddpg", "td3", "sac"], ["none", "layer"], ["adam"], [False]),
        ("sac", "layer", "adam", True),
        # Under batch normalisation a bias has a gradient of mere rounding, which Adam would magnify.
        *itertools.product(["ddpg", "td3", "sac"], ["batch"], ["sgd"], [False]),
    ],
)
def test_updates_equal_the_textbooks(algorithm, normalization, optimizer, is_continuing):
    options = f"ddpg={{normalization: {normalization}, optimizer: {optimizer}}}"
    temperature = ["ddpg.initial_temperature=0.3", "ddpg.target_entropy=-0.7"] * (algorithm == "sac")
    config, spaces = resolve(
        *SMALL, f"algorithm={algorithm}", options, *temperature, *[CONTINUING] * is_continuing
    )
    torch.manual_seed(0)
    task = AgentSpec(config, spaces).algorithm._task
    update = DDPGUpdate(config.ddpg, task, algorithm == "sac", torch.device("cpu"), torch.float32)
    for one in update.optimizers.values():
        one.learning_rate.fill_(RATE)
    textbook = Textbook(
        update, algorithm, normalization, optimizer, algorithm == "sac" and normalization != "none"
    )
    for number in range(1, 13):
        obs, following = ({"obs": 1 + 2 * torch.randn(32, 3)} for _ in range(2))
        batch = Transitions(obs, torch.rand(32, 1), 5 * torch.randn(32, 1), torch.rand(32, 1), following)
        if number == 7:  # the only termination
            batch.discount[3] = 0
        textbook.pessimism, textbook.target_entropy = (
            (-0.5, -2.7) if is_continuing and number < 7 else (1, -0.7)
        )
        with_policy = number % config.ddpg.policy_delay == 0
        torch.manual_seed(number)
        noise = torch.stack([torch.randn(32, 1) for _ in range(2)], 1)  # what the textbook will draw
        update(batch, None, noise[:, : update.noises], with_policy)
        torch.manual_seed(number)
        textbook.step(batch, with_policy)
    obs, action = obs["obs"], batch.action
    torch.testing.assert_close(update.policy.dense(obs, False), textbook.policy(obs), atol=2e-5, rtol=1e-3)
    for value, critic in zip(update.critics([obs, action], False), textbook.critics, strict=True):
        torch.testing.assert_close(value, critic(textbook.joined(obs, action)), atol=2e-5, rtol=1e-3)
    if algorithm == "sac":
        assert float(update.temperature) == pytest.approx(textbook.log_alpha.exp().item(), rel=1e-5)


def test_the_density_of_a_squashed_action_is_finite_far_out():
    action, log_prob = squashed_sample(torch.tensor([[40.0, 0.0]]), torch.zeros(1, 1))
    assert (action.item(), log_prob.item()) == pytest.approx((1, 80 - np.log(4) - 0.5 * np.log(2 * np.pi)))


def trained(*keys, fragments=3, **hardware):
    """Every model gets the same fragments, from the first policy."""
    keys = (*SMALL, "envs_per_actor=2", "ddpg.warmup_steps=20", "ddpg.updates_per_step=0.25", *keys)
    model, rollout = model_and_collector(*keys, **hardware)
    metrics = [model.update(rollout.collect()) for _ in range(fragments)]
    return model, metrics[-1]


@pytest.mark.parametrize(
    "keys",
    [
        ("algorithm=ddpg", OPTIONS, "ddpg.normalization=batch", "ddpg.prioritized=true", "ddpg.n_step=3"),
        ("algorithm=td3", "ddpg.normalization=layer", "ddpg.max_grad_norm=0.1"),
        ("algorithm=sac", "ddpg.optimizer=sgd", CONTINUING),
    ],
)
@pytest.mark.parametrize(
    ("mode", "device"), [("traced", "cpu"), pytest.param("auto", "cuda", marks=pytest.mark.gpu)]
)
def test_the_whole_update_is_one_graph_that_equals_eager_torch(keys, mode, device):
    (eager, _), (compiled, _) = (trained(*keys, mode=one, device=device) for one in ("eager", mode))
    assert {step.form for step in compiled._learning._steps.compiled.values()} <= {"traced", "cuda-graph"}
    for name, value in eager.snapshot().learning.items():
        np.testing.assert_allclose(compiled.snapshot().learning[name], value, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(("progress", "rises"), [(0, True), (0.45, True), (0.55, False), (1, False)])
def test_the_early_entropy_falls_over_the_run(progress, rises):
    """The target passes the policy's entropy, which is near 0, half way through."""
    continuing = "ddpg.continuing={entropy_change: -20, early_entropy: 40}"
    model, _ = model_and_collector(*SMALL, "algorithm=sac", "ddpg.target_entropy=0", continuing, mode="eager")
    update, obs = model._learning._update, {"obs": torch.randn(32, 3)}
    update.set_progress(progress)
    before = update.temperature.item()
    batch = Transitions(obs, torch.rand(32, 1), torch.rand(32, 1), torch.ones(32, 1), obs)
    update(batch, None, torch.randn(32, 2, 1), True)
    assert (update.temperature.item() > before) == rises


def test_a_resumed_run_remembers_that_its_task_can_terminate():
    (ended, _), (resumed, _) = (trained("algorithm=sac", CONTINUING, mode="eager") for _ in range(2))
    obs = {"obs": torch.randn(32, 3)}
    batch = Transitions(obs, torch.rand(32, 1), torch.rand(32, 1), torch.zeros(32, 1), obs)
    assert resumed._learning.state()["is_continuing"]
    ended._learning._update(batch, None, torch.randn(32, 2, 1), True)
    resumed._learning.load(ended._learning.state())
    assert not resumed._learning.state()["is_continuing"]


@pytest.mark.parametrize("own", [("algorithm=ddpg",), ("algorithm=sac", CONTINUING)])
def test_the_native_update_equals_eager_torch(own, needs_compiler):
    keys = *own, "ddpg.normalization=layer", "network.hidden=[128, 128]"  # zeros are skipped
    with computing_on("cpu", 2):  # PPO's test builds for one thread
        (eager, _), (native, metrics) = (trained(*keys, mode=one) for one in ("eager", "native"))
    assert metrics["native_step"] == 1
    for name, value in eager.snapshot().learning.items():
        np.testing.assert_allclose(
            native.snapshot().learning[name], value, atol=1e-4, rtol=1e-3, err_msg=name
        )


@pytest.mark.parametrize("normalization", ["none", "batch", "layer"])
@pytest.mark.parametrize("algorithm", ["ddpg", "sac"])
def test_actors_compute_what_the_learners_policy_does_outside_training(algorithm, normalization):
    keys = (
        f"algorithm={algorithm}",
        OPTIONS,
        f"ddpg.normalization={normalization}",
        "ddpg.learning_rate=0.005",
    )
    model, _ = trained(*keys)
    acting, obs = model.parts.algorithm.acting(np.random.default_rng(0)), torch.randn(50, 3)
    acting.load(model.parameters.weights.named())
    expected = model._learning._update.policy.dense(obs, False)[:, :1].tanh().detach()
    assert expected.std() > 1e-3
    np.testing.assert_allclose(acting.exploit({"obs": obs.numpy()})["action"], expected, atol=1e-5)


@pytest.mark.parametrize(
    "option",
    [
        "dropout=0.2",
        "relu_bias=true",
        "critic_towers=true",
        "critic_weight_norm=true",
        "critic_learning_rate=0",
    ],
)
def test_each_option_changes_what_is_learned(option):
    plain, changed = (trained("algorithm=ddpg", *keys)[1] for keys in ([], [f"ddpg.{option}"]))
    assert changed["mean_q"] != pytest.approx(plain["mean_q"], rel=1e-4)


def test_learning_rates_follow_their_schedules():
    keys = (
        "algorithm=ddpg",
        "steps=128",
        "ddpg.learning_rate={start: 0.01, end: 0}",
        "ddpg.critic_learning_rate=0",
    )
    (start, _), (model, metrics) = trained(*keys, fragments=1), trained(*keys)
    assert metrics["learning_rate"] == pytest.approx(0.005)
    np.testing.assert_equal(*(section("critics/weights", one.snapshot().learning) for one in (start, model)))
