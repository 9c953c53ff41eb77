"""Runs that change their settings as they resume."""

import functools
import json
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import model_and_collector

import distrl
from distrl.actor.rollout import Rollout
from distrl.agent.resolution import Request
from distrl.algorithms import ALGORITHMS, plugin
from distrl.checkpoint.directory import RunDirectory
from distrl.config.sources import from_command_line
from distrl.core.errors import InputError
from distrl.core.interfaces import Hardware
from distrl.learner.resuming import resumed
from distrl.learner.state import TrainState
from distrl.telemetry.catalog import ACTOR_PHASES
from distrl.telemetry.stopwatch import Stopwatch

CONSENT = "resume_changed=true"
_PPO = {"rollout_length": 8, "batch_size": 16, "minibatch_size": 8, "epochs": 2, "learning_rate": 0.003}
_REPLAY = {"warmup_steps": 2, "batch_size": 4, "replay_size": 500}
_DDPG = {**_REPLAY, "rollout_length": 4, "updates_per_step": 0.5}
_DQN = {**_DDPG, "updates_per_step": 0.25, "prioritized": True, "learning_rate": 0.1}
_SEARCH = {**_REPLAY, "updates_per_step": 0.05, "simulations": 8}
_PENDULUM = "env=Pendulum-v1"
_GAME = "alphazero-tictactoe", "envs_per_actor=3", f"alphazero={_SEARCH}"
RUNS = {
    "ppo": (_PENDULUM, f"ppo={_PPO}"),
    "steered": (_PENDULUM, f"ppo={_PPO}", "ppo.desired_kl=0.01"),
    "referring": (_PENDULUM, f"ppo={_PPO}", "ppo.reference_weight=1"),
    "memory": (_PENDULUM, f"ppo={_PPO}", "network.memory=4"),
    "ddpg": (_PENDULUM, "envs_per_actor=1", "algorithm=ddpg", f"ddpg={_DDPG}", "ddpg.prioritized=true"),
    "td3": (_PENDULUM, "envs_per_actor=1", "algorithm=td3", f"ddpg={_DDPG}"),
    "sac": (_PENDULUM, "envs_per_actor=1", "algorithm=sac", f"ddpg={_DDPG}"),
    "sac memory": (_PENDULUM, "envs_per_actor=1", "algorithm=sac", f"ddpg={_DDPG}", "network.memory=2"),
    "dqn": ("env=CartPole-v1", "envs_per_actor=2", "algorithm=dqn", f"dqn={_DQN}", "steps=100"),
    "dqn memory": ("env=CartPole-v1", "envs_per_actor=1", "algorithm=dqn", f"dqn={_DQN}", "network.memory=2"),
    "dqn uniform": ("env=CartPole-v1", "algorithm=dqn", f"dqn={_DQN | {'prioritized': False}}"),
    "gumbel": _GAME,
    "puct": (*_GAME, "alphazero.search=puct"),
}
CHANGES = {
    "ppo": """rollout_length=4 batch_size=32 minibatch_size=4 epochs=1 max_lag=0 learning_rate=0.02
        desired_kl=0.1 clip_range=1e-3 entropy_weight=1 gae_lambda=0.5 value_weight=9 value_clip=1e-3
        target_kl=1e-9 max_grad_norm=99 clip_critic_apart=false max_kl=1e-9 advantage_floor=99
        correlation_time=2 correlated_steps=50 reference_weight=9""",
    "referring": "reference_every=1 reference_weight=0",
    "steered": "learning_rate=1e-4 desired_kl=1e-7 desired_kl=null",
    "memory": "sequence_length=2",
    "ddpg": """batch_size=6 updates_per_step=1 rollout_length=6 n_step=3 importance_exponent=0
        learning_rate=0.01 critic_learning_rate=0.01 max_grad_norm=1e-3 tau=1 dropout=0.5 noise.sigma=0.3
        noise.mean=0.3 noise.theta=3 noise.dt=3 noise.start=0.5 noise.ladder=3""",
    "td3": "policy_delay=1 target_noise=0.4 target_noise_clip=0.01",
    "sac": "target_entropy=9 centering=0.5 recency=5 correlation_time=9",
    "sac memory": "sequence_length=2 burn_in=0",
    "dqn": """batch_size=6 updates_per_step=1 rollout_length=6 n_step=1 importance_exponent=0 tau=1
        learning_rate=0.01 max_grad_norm=1e-3 target_period=2 double=false epsilon=0.9 exploration_fraction=1
        epsilon_spread=0""",
    "dqn memory": "sequence_length=2 burn_in=0",
    "dqn uniform": "recency=5",
    "gumbel": """simulations=3 reuse_subtree=false gumbel_actions=2 gumbel_scale=9 random_moves=1
        rollout_length=4 batch_size=6 updates_per_step=0.2 learning_rate=0.01 max_grad_norm=1e-3
        value_weight=9""",
    "puct": "puct_weight=99 dirichlet_alpha=0.01 dirichlet_share=1 temperature=9 temperature_moves=0",
}
CASES = [(run, change) for run, changes in CHANGES.items() for change in changes.split()]


def arguments(run):
    return [*RUNS[run], "actors=1", "network.hidden=[8]", "run_dir=run"]


def section(run):
    return ALGORITHMS[stored(run).config.algorithm].section


@functools.cache
def stored(run):
    model, rollout = model_and_collector(*arguments(run), mode="eager")
    for _ in range(2):
        model.update(rollout.collect())
        rollout.load(model.parameters)
    return model.snapshot()


def resume(checkpoint, *keys):
    copy = replace(checkpoint, progress=checkpoint.progress.model_copy())
    return resumed(Request(from_command_line(keys)), copy)


def trained_on(start, batches=3, mode="eager"):
    """By the last of several actors. Returns the state and the last update's metrics."""
    state = TrainState(start.config, start.spaces, Hardware("cpu", mode), start.stored)
    rollout = Rollout(start.config, start.spaces, 3, Stopwatch(*ACTOR_PHASES), 1.0)
    for _ in range(batches):
        rollout.load(state.parameters)
        metrics = state.update(rollout.collect())
    return state, metrics


def networks(checkpoint):
    return np.concatenate([one.ravel() for name, one in checkpoint.learning.items() if "weights/" in name])


def outcome(run, *keys):
    state, _ = trained_on(resume(stored(run), *arguments(run), CONSENT, *keys))
    return networks(state.snapshot()).tobytes(), state.parts.algorithm.demand().max_lag


@functools.cache
def unchanged_outcome(run):
    first = outcome(run)
    assert outcome(run) == first
    return first


@pytest.mark.parametrize(("run", "change"), CASES)
def test_a_changed_key_changes_what_is_learned_from_then_on(run, change):
    assert outcome(run, f"{section(run)}.{change}") != unchanged_outcome(run)


def test_a_changed_saturation_weight_pulls_at_a_saturated_policy():
    learning, bias = dict(stored("td3").learning), "policy/weights/dense.last.bias"
    saturated = replace(stored("td3"), learning=learning | {bias: learning[bias] + 20})
    for weight, is_moved in ((0, False), (1, True)):
        state, _ = trained_on(
            resume(saturated, *arguments("td3"), CONSENT, f"ddpg.saturation_weight={weight}")
        )
        assert (state.snapshot().learning["policy/adam_mean/dense.last.bias"] > 0.5).all() == is_moved


def test_a_changed_bounds_weight_pulls_at_a_mean_beyond_its_bound():
    learning, bias = dict(stored("ppo").learning), "policy.layers.1.bias"
    beyond = replace(stored("ppo"), learning=learning | {f"weights/{bias}": learning[f"weights/{bias}"] + 20})
    ends = []
    for weight in (0, 100):
        state, _ = trained_on(resume(beyond, *arguments("ppo"), CONSENT, f"ppo.bounds_weight={weight}"))
        ends.append(state.snapshot().learning[f"weights/{bias}"].item())
    assert ends[1] < ends[0] - 0.01


def test_every_adjustable_key_has_its_effect_tested():
    tested = {(section(run), change.partition("=")[0]) for run, change in CASES}
    tested |= {("ddpg", "saturation_weight"), ("ppo", "bounds_weight")}
    kinds = map(ALGORITHMS.__getitem__, ("ppo", "sac", "dqn", "alphazero"))
    assert tested == {(one.section, key) for one in kinds for key in one.settings_type.adjustable_keys}


@pytest.mark.parametrize("run", ["ppo", "sac", "gumbel"])
def test_a_rate_of_zero_stops_the_compiled_step_in_spite_of_the_optimisers_momentum(run):
    start = resume(stored(run), *arguments(run), CONSENT, f"{section(run)}.learning_rate=0")
    state, _ = trained_on(start, mode="traced")
    assert state.progress.updates > stored(run).progress.updates
    # Restoring SAC's fixed norms rounds its weights.
    np.testing.assert_allclose(networks(state.snapshot()), networks(stored(run)), rtol=0, atol=1e-6)


def test_a_steered_rate_starts_again_only_when_the_first_rate_is_changed():
    def rate(change):
        start = resume(stored("steered"), *arguments("steered"), CONSENT, change)
        return trained_on(start, batches=1)[1]["learning_rate"]

    steps = 1.5**4  # the most that the four gradient steps of an update can change it by
    before = stored("steered").learning["steered_rate"]
    assert (
        before / steps <= rate("ppo.gae_lambda=0.5") * 1.001
        and rate("ppo.learning_rate=1e-6") < 1e-6 * steps * 1.001
    )


def test_without_consent_the_refusal_names_the_key_and_both_ways_on():
    message = r"ppo.epochs was 2, now 3.*run/config\.yaml.*add resume_changed=true"
    with pytest.raises(InputError, match=message):
        resume(stored("ppo"), *arguments("ppo"), "ppo.epochs=3")


@pytest.mark.parametrize(
    "key",
    [
        "gamma=0.9",
        "env_args.g=3",
        "network.activation=relu",
        "ppo.normalize_returns=false",
    ],
)
def test_consent_does_not_cover_what_gives_the_stored_state_its_meaning(key):
    with pytest.raises(
        InputError, match=rf"different experiment: {key.partition('=')[0]} was.*init_from=run"
    ):
        resume(stored("ppo"), *arguments("ppo"), CONSENT, key)


def test_consent_is_only_for_the_keys_that_are_given():
    start = resume(stored("ppo"), "env=Pendulum-v1", "network.hidden=[8]", CONSENT, "ppo.clip_range=0.1")
    assert [one.key for one in start.stored.progress.changes] == ["ppo.clip_range"]
    assert (start.config.ppo.epochs, start.config.ppo.learning_rate.start) == (2, 0.003)


def test_a_new_schedule_is_read_at_the_runs_progress_and_refused_once_that_has_ended():
    keys, old = (*arguments("ppo"), CONSENT, "ppo.entropy_weight={start: 0.4, end: 0}"), stored("ppo")
    halfway, ended = (
        replace(old, progress=old.progress.model_copy(update={"schedule_progress": one}))
        for one in (0.5, 1.0)
    )
    assert trained_on(resume(halfway, *keys), batches=1)[1]["entropy_weight"] == pytest.approx(0.2)
    with pytest.raises(InputError, match=r"schedules have ended.*plain number"):
        resume(ended, *keys)


def test_a_finished_run_records_no_change_since_it_trains_nothing():
    assert not resume(
        stored("ppo"), *arguments("ppo"), CONSENT, "ppo.epochs=3", "steps=1"
    ).stored.progress.changes


def test_a_changed_key_without_a_run_dir_warns_that_the_run_is_a_new_one(caplog):
    Request(from_command_line(["env=CartPole-v1", "ppo.epochs=3", CONSENT]))
    assert "holds no run, so a new one starts" in caplog.text


class OwnSettings(plugin.Settings):
    adjustable_keys = ("rate",)
    restarted_state = {"rate": "optimizer"}  # noqa: RUF012

    rate: plugin.NonNegative = 1.0
    width: plugin.Count = 1


class OwnLearning(plugin.Learning):
    def __init__(self, settings):
        self.policy = torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.SGD(self.policy.parameters(), settings.rate)

    def update(self, batch, progress):
        self.policy.bias.grad = torch.ones(1)
        self.optimizer.step()
        return {}


class OwnActing(plugin.Acting):
    def __init__(self):
        self.policy = torch.nn.Linear(1, 1)

    def explore(self, inputs):
        return {"action": np.zeros(len(inputs["obs"]))}

    exploit = explore


class Own(plugin.Algorithm):
    section, settings_type = "own", OwnSettings

    def demand(self):
        return plugin.Demand(2, 1, 0)

    def acting(self, rng, place):
        return OwnActing()

    def learning(self, seed, sight, hardware):
        return OwnLearning(self.settings)


def test_a_users_algorithm_changes_the_keys_that_it_declares_and_no_others():
    keys = "env=CartPole-v1", f"algorithm={__name__}:Own", "actors=1"
    old = model_and_collector(*keys)[0].snapshot()
    state, _ = trained_on(resume(old, *keys, CONSENT, "own.rate=0.25"), batches=1)
    assert old.policy["policy/bias"] - state.snapshot().policy["policy/bias"] == pytest.approx(0.25)
    with pytest.raises(InputError, match=r"different experiment: own\.width"):
        resume(old, *keys, CONSENT, "own.width=2")


@pytest.mark.slow
def test_a_change_reaches_the_actors_and_holds_in_later_resumes(caplog):
    caplog.set_level(logging.INFO)
    keys = {"env": "Pendulum-v1", "deterministic": True, "compile": "eager", "network": {"hidden": [8]}}
    first = distrl.train(steps=2048, **keys)  # in its default directory
    weights = RunDirectory(first.dir).latest().policy
    changed = {"learning_rate": 0, "rollout_length": 16, "batch_size": 256, "max_lag": 0}
    second = distrl.train(first.dir / "config.yaml", steps=2560, ppo=changed, resume_changed=True)
    rate = {"step": 2048, "key": "ppo.learning_rate", "old": {"start": 1e-3, "end": 1e-4}, "new": 0}
    assert len(second.summary["changes"]) == 4 and rate in second.summary["changes"]
    assert "Changed at step 2,048: ppo.batch_size was 2048, now 256." in caplog.text
    assert "rollout_length: 16" in (first.dir / "config.yaml").read_text()

    third = distrl.train(steps=3072, **keys)
    assert (third.dir, third.summary["changes"]) == (first.dir, second.summary["changes"])
    rows = [json.loads(line) for line in Path(first.dir, "metrics.jsonl").read_text().splitlines()]
    assert [(row["env_steps"], row["policy_lag"]) for row in rows[1:]] == [
        (2048 + 256 * n, 0) for n in range(1, 5)
    ]
    np.testing.assert_equal(RunDirectory(first.dir).latest().policy, weights)
    with pytest.raises(InputError, match=r"ppo\.max_lag was 0, now 1"):
        distrl.train(run_dir=first.dir, steps=9000, ppo={"max_lag": 1}, **keys)
