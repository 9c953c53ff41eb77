import itertools
import sys
from contextlib import closing

import numpy as np
import pytest
from builders import rollout_of

from distrl.core.errors import InputError, RunError
from distrl.envs.probe import probe
from distrl.envs.source import EnvSource


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
        ("toy_envs:Countr", {}, "Did you mean 'Counter'"),
        ("nowhere:make", {}, "no module 'nowhere'"),
        ("envs/mine.py:make", {}, "my_env:make"),
        ("__main__:make", {}, "cannot import '__main__'"),
        ("CartPole-v1", {"gravity": 3}, "'gravity'.*sutton_barto_reward"),
        ("CartPole-v1", {"max_episode_steps": 0}, "max_episode_steps is 0"),
        ("toy_envs:Faulty", {"falt": 3}, "'falt'.*fault, at"),
        ("toy_envs:Choices", {}, r"action\['say'\] is Text"),
        ("builtins:dict", {}, "returned dict"),
    ],
)
def test_an_unusable_environment_is_refused_with_the_reason(name, arguments, message, monkeypatch):
    monkeypatch.setenv("DISTRL_TRUST", "builtins:dict")
    with pytest.raises(InputError, match=message):
        probe(EnvSource(name, arguments))


def test_an_error_inside_a_module_in_the_working_directory_shows_the_users_line(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "half_installed.py").write_text("import its_missing_dependency\n")
    with pytest.raises(RunError, match=r"(?s)half_installed\.py.*its_missing_dependency") as failure:
        EnvSource("half_installed:make", {})
    assert "source.py" not in str(failure.value)


def test_the_vector_form_is_used_only_where_there_is_one():
    assert probe(EnvSource("CartPole-v1", {})).has_vector_form
    assert not probe(EnvSource("Pendulum-v1", {})).has_vector_form


@pytest.mark.parametrize("env", ["CartPole-v1", "envpool:CartPole-v1"])
@pytest.mark.parametrize("limit", ["-1", "null"])
def test_no_time_limit_or_the_registered_one_cuts_no_short_episode(env, limit):
    keys = (f"env={env}", f"env_args.max_episode_steps={limit}", "actors=1", "envs_per_actor=2")
    with closing(rollout_of(*keys, "ppo.rollout_length=100")) as rollout:
        fragment = rollout.collect()
    assert fragment["terminated"].any() and not fragment["truncated"].any()


def test_a_number_in_quotes_is_a_number_only_where_the_environment_expects_one():
    assert EnvSource("Pendulum-v1", {"g": "9.81"}).single().unwrapped.g == 9.81
    assert EnvSource("Pendulum-v1", {"max_episode_steps": "7"}).single().spec.max_episode_steps == 7
    assert EnvSource("toy_envs:Faulty", {"fault": "7", "at": "3"}).single().__dict__.items() >= {
        ("fault", "7"),
        ("at", 3),
    }


def test_mujocos_profiler_is_off_unless_the_user_has_set_a_timer():
    mujoco = pytest.importorskip("mujoco")

    def profiled_time():
        env = EnvSource("Hopper-v5", {}).single()
        env.reset(seed=0)
        env.step(np.zeros(3))
        return env.unwrapped.data.timer[mujoco.mjtTimer.mjTIMER_STEP].duration

    assert profiled_time() == 0
    mujoco.set_mjcb_time(itertools.count().__next__)
    try:
        assert profiled_time() > 0
    finally:
        mujoco.set_mjcb_time(None)
