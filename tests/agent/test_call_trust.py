import sys
from pathlib import Path

import pytest

from distrl.agent.call_trust import allow_call, require_trusted_calls
from distrl.config.sources import gather
from distrl.config.validation import validate
from distrl.core import consent
from distrl.core.trust import UntrustedCode

OWN = """
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Windy(CartPoleEnv):
    def set_wind(self, wind): ...

class Noisy(gym.Wrapper):
    def set_noise(self, noise): ...

def make():
    return Windy()
"""


@pytest.fixture(autouse=True)
def own_module(monkeypatch, tmp_path):
    Path("windy.py").write_text(OWN)
    monkeypatch.setenv("DISTRL_CACHE", str(tmp_path / "cache"))
    for name in ("_given", "_used"):
        monkeypatch.setattr(consent, name, set())
    yield
    sys.modules.pop("windy", None)


def config_of(**keys):
    return validate(gather(None, keys))


@pytest.mark.parametrize("env", ["windy:Windy", "windy:make"])
def test_only_methods_that_the_users_own_code_defines_need_no_consent(env):
    config = config_of(env=env, wrappers=["windy:Noisy"])
    require_trusted_calls(config, ["set_wind", "set_noise"])
    for inherited in ("set_wrapper_attr", "render"):
        with pytest.raises(UntrustedCode, match=f"DISTRL_TRUST=call:{env.replace(':', '.')}/{inherited}"):
            require_trusted_calls(config, ["set_wind", inherited])


def test_consent_is_remembered_for_one_method_of_one_environment(monkeypatch):
    config, other = config_of(env="CartPole-v1"), config_of(env="Acrobot-v1")
    allow_call(config, "set_wrapper_attr")
    consent._given.clear()
    require_trusted_calls(config, ["set_wrapper_attr"])
    for one, method in ((config, "render"), (other, "set_wrapper_attr")):
        with pytest.raises(UntrustedCode):
            require_trusted_calls(one, [method])
    monkeypatch.setenv("DISTRL_TRUST", "call:CartPole-v1/render")
    require_trusted_calls(config, ["render"])
