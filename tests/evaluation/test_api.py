"""`distrl.evaluate`, and what `distrl eval` shares with it."""

import functools
import json
import os
import threading

import gymnasium as gym
import numpy as np
import pytest
from builders import resolve
from evaluated import Chaotic, Doubled, Errand
from lessons import Shifts

import distrl
from distrl.agent.policy import Policy
from distrl.checkpoint.call_history import NO_CALLS, StoredCall
from distrl.checkpoint.directory import RunDirectory
from distrl.cli.commands.evaluation import evaluate as eval_command
from distrl.connectors import Connector
from distrl.core import consent
from distrl.core.interfaces import Hardware
from distrl.evaluation.episodes import evaluate_in_training
from distrl.learner.outcome import Run
from distrl.learner.state import TrainState
from distrl.transport.messages import EvalRequest


@functools.cache
def untrained(keys):
    return TrainState(*resolve(*keys.split()), Hardware("cpu", "eager"), None)


def policy_of(keys, stochastic=False, call=None):
    checkpoint = untrained(keys).policy_snapshot()
    if call:
        checkpoint.progress.calls = NO_CALLS.plus([StoredCall.of(call[0], call[1:], {})])
    return Policy(checkpoint, stochastic, 0)


ERRAND = "env=evaluated:Errand env_args.pay=10 wrappers=[evaluated:Doubled]"
CHAOTIC = "env=evaluated:Chaotic network.memory=4 envs_per_actor=16"


def vector(mode="NextStep"):
    return gym.vector.SyncVectorEnv([Errand] * 4, autoreset_mode=mode)


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep", "Disabled"])
def test_success_and_the_last_info_are_means_over_episodes_and_the_rest_over_steps(mode):
    policy, env = policy_of("env=evaluated:Errand"), mode and vector(mode)
    result = distrl.evaluate(policy, env, episodes=6)
    assert (result["mean_return"], result["mean_length"], result["success_rate"]) == (2.5, 2.5, 0.5)
    assert result["env_final_info"]["time"] == 2.5
    assert result["env_info"]["time"] == pytest.approx((1 + 2 + 1 + 2 + 3) / 5)
    assert result["env_info"]["is_success"] == result["env_final_info"]["is_success"] == 0.5
    capped = distrl.evaluate(policy, env, episodes=6, max_steps=1)
    assert (capped["success_rate"], capped["env_final_info"]["time"], capped["capped_episodes"]) == (0, 1, 6)


def test_an_evaluation_in_training_has_the_success_rate_and_one_without_success_has_none():
    state = untrained("env=evaluated:Errand")
    snapshot, request = state.policy_snapshot(), EvalRequest(state.parameters, 0, 5, 100)
    assert evaluate_in_training(snapshot.config, snapshot.spaces, request).success_rate == pytest.approx(0.6)
    assert distrl.evaluate(policy_of(CHAOTIC), episodes=1)["success_rate"] is None


def test_any_form_of_environment_gets_the_runs_wrappers_and_the_env_args_that_it_takes():
    def pay(*env, **options):
        return distrl.evaluate(policy_of(ERRAND), *env, episodes=1, **options)["mean_return"] / 2

    lock, instance = threading.Lock(), Errand(7)
    assert pay() == pay(Errand) == pay("evaluated:Errand") == pay(lambda pay: Errand(pay)) == 20
    assert pay(env_args={"pay": 3}) == pay(functools.partial(Errand, pay=3)) == 6
    assert pay(lambda: lock and Errand(4)) == 8  # which cannot be pickled
    assert pay(instance) == pay(Doubled(instance), wrappers=[]) == 14
    assert pay(wrappers=[Doubled, lambda env: Doubled(env)]) == 40
    assert not instance.is_closed and "close" not in vars(instance)
    with pytest.raises(distrl.InputError, match=r"already wrapped in Doubled.*wrappers=\[\]"):
        pay(Doubled(instance))


@pytest.mark.parametrize("env", ["Levels", "vector", "tensors"])
def test_the_runs_own_environment_gets_its_calls_unless_the_user_chooses_the_task(env, monkeypatch):
    monkeypatch.setenv("DISTRL_CACHE", os.path.abspath("cache"))  # other tests have allowed the call
    monkeypatch.setattr(consent, "_given", set())
    policy = policy_of(f"env=levelled_envs:{env}", call=("set_level", 2))
    with pytest.raises(distrl.InputError, match="DISTRL_TRUST=call:"):
        distrl.evaluate(policy)
    assert distrl.evaluate(policy, env_args={"key": "success"})["mean_return"] == 0
    assert distrl.evaluate(policy, f"levelled_envs:{env}")["mean_return"] == 0
    monkeypatch.setenv("DISTRL_TRUST", f"call:levelled_envs.{env}/set_level")
    result = distrl.evaluate(policy)
    assert (result["mean_return"], result["success_rate"]) == (2 * 3, 0)


def test_an_environment_that_renders_is_opened_once_so_that_no_video_is_overwritten():
    class Drawn(Chaotic):
        render_mode = "rgb_array"

    policy, Chaotic.made = policy_of(CHAOTIC), 0
    distrl.evaluate(policy, Drawn, episodes=3)
    assert Chaotic.made == 1


def test_a_function_that_returns_the_same_environment_each_time_plays_the_episodes_in_turn():
    policy, one = policy_of(CHAOTIC), Chaotic()
    assert distrl.evaluate(policy, lambda: one, episodes=4) == distrl.evaluate(policy, episodes=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 0}, "episodes is 0, but should be a whole number from 1"),
        ({"env": 5}, "should be an id, an environment, or a callable"),
        ({"env": "CartPole-v1"}, "spaces of 'CartPole-v1'"),
        ({"env": Errand(), "workers": 2}, "need to know how it is made"),
        ({"env": Errand(), "env_args": {"pay": 1}}, "need to know how it is made"),
        ({"env": Errand(), "video": "a.gif"}, "render_mode='rgb_array'"),
        ({"env": vector, "wrappers": [], "workers": 1}, "batched simulator. Leave out --workers"),
        ({"env_args": {"pya": 1}}, "pya"),
        ({"checkpoint": "best"}, "A loaded policy has no other checkpoint"),
        ({"opponent": "random"}, "not a game"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(distrl.InputError, match=message):
        distrl.evaluate(policy_of(ERRAND), **options)


class Constant(Connector):
    value = 0.0

    def action(self, actions, carry):
        return np.full_like(actions, self.value)


def test_edits_to_the_connectors_count_and_the_policys_own_episode_goes_on():
    policy = policy_of("env=evaluated:Errand")
    policy.action_connectors.insert(0, constant := Constant())
    constant.value = 0.5
    for env in (Errand, vector):
        assert distrl.evaluate(policy, env, episodes=2)["env_info"]["action"] == 4.5
    asked, plain = policy_of(CHAOTIC), policy_of(CHAOTIC)
    assert asked.act([0.3]) == plain.act([0.3])
    distrl.evaluate(asked, episodes=2)
    assert asked.act([0.6]) == plain.act([0.6])


@pytest.mark.parametrize("noise", ["seeded", "global", "rare", "listed"])
def test_results_are_the_same_to_the_last_digit_however_many_episodes_run_at_once(noise):
    def result(**options):
        Chaotic.made = 0
        given = {"episodes": 18, "max_steps": 34, "env_args": {"noise": noise}}
        return distrl.evaluate(policy_of(CHAOTIC), **given, **options)

    alone = result(num_envs=1)
    assert Chaotic.made == 1 and alone["std_return"] > 0
    assert result() == alone
    assert Chaotic.made == (16 if noise in ("seeded", "rare") else 1)
    if noise != "listed":  # whose episodes do not follow from their seeds
        assert result(num_envs=5) == alone


@pytest.mark.slow
def test_workers_take_a_lambda_edited_connectors_and_calls_and_change_no_result(monkeypatch):
    class Halved(Connector):
        def action(self, actions, carry):
            return actions / 2

    policy = policy_of(CHAOTIC, stochastic=True)
    policy.action_connectors.insert(0, Halved())
    given = {"env": lambda: Chaotic("global"), "episodes": 5, "max_steps": 50}
    assert distrl.evaluate(policy, workers=2, **given) == distrl.evaluate(policy, **given)
    assert distrl.evaluate(policy, **given) != distrl.evaluate(policy, stochastic=False, **given)
    monkeypatch.setenv("DISTRL_TRUST", "call:evaluated.Chaotic/set_wrapper_attr")
    called = policy_of(CHAOTIC, call=("set_wrapper_attr", "fails", True))
    with pytest.raises(distrl.RunError, match="seed 3 is unlucky"):
        distrl.evaluate(called, workers=1, episodes=5, max_steps=50)


def test_episodes_of_a_lambda_can_be_recorded():
    distrl.evaluate(policy_of(ERRAND), lambda: Errand(3), episodes=2, stochastic=True, record="played")
    assert len(list(distrl.read_episodes("played"))) == 2


def test_each_agents_episode_counts_for_the_success_rate():
    class Reporting(Shifts):
        def step(self, actions):
            *rest, _ = super().step(actions)
            return *rest, {agent: {"is_success": agent == "a"} for agent in actions}

    assert (
        distrl.evaluate(policy_of("env=lessons:Shifts policies={}"), Reporting, episodes=2)["success_rate"]
        == 0.25
    )


def test_the_command_takes_a_file_and_other_env_args_and_prints_what_the_function_returns(capfd):
    directory = RunDirectory("run")
    directory.path.mkdir()
    file = str(directory.save_named("early", untrained(ERRAND).snapshot()))
    eval_command(file, ["env_args.pay=3"], as_json=True)
    result = distrl.evaluate("run", checkpoint="early", env_args={"pay": 3})
    assert json.loads(capfd.readouterr().out) == result and result["mean_return"] == 15
    loaded = distrl.load_policy(Run(directory.path, {}), checkpoint="early")
    assert distrl.evaluate(loaded, env_args={"pay": 3}) == result
    eval_command("run", ["wrappers=[]"], checkpoint="early")
    text = capfd.readouterr().out
    assert "Mean return 25" in text and "Success rate 50.0%" in text and "episode's end: time 2.5" in text
    with pytest.raises(distrl.InputError, match="'gamma=1' is not a key of the environment"):
        eval_command(file, ["gamma=1"])


@pytest.mark.slow
def test_a_run_is_evaluated_with_the_value_that_its_lambda_had_and_stands_for_its_directory():
    pay, keys = 3, {"actors": 1, "envs_per_actor": 2, "compile": "eager", "ppo": {"rollout_length": 8}}
    run = distrl.train(env=lambda: Errand(pay), steps=16, record=True, **keys)
    pay = 4
    assert distrl.evaluate(run, episodes=1)["mean_return"] == 2 * 3
    assert next(distrl.read_episodes(run)).rewards[0] == 3
