from contextlib import closing

import numpy as np
import pytest
from builders import rollout_of
from levelled_envs import KINDS, open_rollout, vector, wrapped

from distrl.algorithms.alphazero.planner import AlphaZeroPlanner
from distrl.core.arrays import on_host
from distrl.core.errors import InputError
from distrl.envs.calls import CallError, EnvCall


def rewards(rollout):
    fragment = rollout.collect()
    return set(fragment["reward"][fragment["valid"]])


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.gpu] * ("GPU" in kind)) for kind in KINDS]
)
def test_a_call_reaches_every_environment_and_one_that_fails_leaves_them_working(kind):
    with closing(open_rollout(kind)) as rollout:
        rollout.call("set_level", [1])
        assert (on_host(rollout.collect()["obs"])[..., 1] == 1).all()  # the first episodes began with it
        rollout.call("set_level", [2], {"more": (1, *[0] * 100_000)})
        assert rewards(rollout) == {3}
        with pytest.raises(CallError, match=r"no method 'set_levl'\. Did you mean 'set_level'"):
            rollout.call("set_levl", [4])
        with pytest.raises(CallError, match=r"(?s)'set_level' failed.*ValueError: no such level"):
            rollout.call("set_level", [-1])
        assert rewards(rollout) == {3}


@pytest.mark.parametrize("name", ["_observe", "__init__", "unwrapped.reset", "", 3, "reset", "step", "close"])
def test_private_methods_and_those_of_the_run_are_refused(name):
    with pytest.raises(InputError, match=repr(name)):
        EnvCall(name)


def test_an_attribute_is_no_method_and_a_vector_form_names_the_way_to_the_single_one():
    with pytest.raises(CallError, match="no method 'level'"):
        EnvCall("level").apply(wrapped())
    with closing(rollout_of("env=CartPole-v1")) as rollout, pytest.raises(CallError, match="vectorize=false"):
        rollout.call("set_wrapper_attr", ["gravity", 1.0])


def test_each_environment_gets_arguments_of_its_own():
    envs = vector(2)
    EnvCall("set_wrapper_attr", ["key", []]).apply(envs)
    first, second = envs.unwrapped.get_attr("key")
    assert first == second == [] and first is not second


def test_a_call_reaches_the_processes_of_an_asynchronous_vector():
    with closing(vector(2, kind="Async")) as envs:
        with pytest.raises(CallError, match="no method"):
            EnvCall("set_levl").apply(envs)
        EnvCall("set_level", [2]).apply(envs)
        assert envs.unwrapped.get_attr("level") == (2, 2)
        with pytest.raises(CallError, match=r"(?s)no such level.*its actor ends too"):
            EnvCall("set_level", [-1]).apply(envs)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["wrapped", "SavedLevels"])
def test_a_search_plans_with_the_environment_as_a_call_has_left_it(env, monkeypatch):
    plans, plan = [], AlphaZeroPlanner.plan
    monkeypatch.setattr(AlphaZeroPlanner, "plan", lambda *a, **k: plans.append(plan(*a, **k)) or plans[-1])
    keys = "algorithm=alphazero", "envs_per_actor=2", "alphazero.simulations=8", "alphazero.rollout_length=4"
    with closing(rollout_of(f"env=levelled_envs:{env}", *keys)) as rollout:
        for level in (5, 7):
            rollout.call("set_level", [level])
            assert rewards(rollout) == {level}
            assert set(np.concatenate([one.reward for one in plans])) == {level}
            plans.clear()
