import re
import shlex
from contextlib import closing
from pathlib import Path

import pytest
from builders import resolve, rollout_of
from wrapping import LENGTH, Labelled

import distrl
from distrl.agent.policy import Policy
from distrl.agent.resolution import Request
from distrl.checkpoint.file import Checkpoint
from distrl.config.sources import from_command_line, gather
from distrl.core.errors import InputError
from distrl.core.interfaces import Hardware
from distrl.evaluation.episodes import evaluate
from distrl.learner.state import TrainState

ENV = "env=wrapping:Labelled"


def columns(*keys):
    return list(resolve(*keys)[1].columns())


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (ENV, ["obs/action_mask", "obs/arm/angle", "obs/secret", "obs/time"]),
        ("env=minigrid:MiniGrid-DoorKey-5x5-v0", ["obs/direction", "obs/image"]),
    ],
)
def test_the_refusal_of_a_space_has_keys_that_can_be_pasted(env, expected):
    with pytest.raises(InputError) as refusal:
        resolve(env)
    (setting,) = shlex.split(re.search("set (.*?)\\. To", str(refusal.value))[1])
    assert columns(env, setting) == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ((ENV, "observation_keys=tim"), "Did you mean 'time'"),
        ((ENV, "observation_keys=arm"), r"\['name'\] is Text.*observation_keys=\[arm/angle\]"),
        ((ENV, "observation_keys=mission"), "A wrapper can convert it"),
        (("env=CartPole-v1", "observation_keys=time"), "not a Dict"),
    ],
)
def test_wrong_keys_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        resolve(*keys)


def test_the_mask_and_the_critics_keys_need_not_be_listed_and_the_run_resumes():
    given = from_command_line([ENV, "observation_keys=time", "critic_keys=secret"])
    request = Request(given)
    config = request.new_run
    assert (config.observation_keys, config.action_mask) == (["time", "secret", "action_mask"], "observation")
    for again in (given, gather(config.plain(), {})):
        assert Request(again).resumed(config, request.spaces) == config
    assert columns(ENV, "observation_keys=time", "action_mask=none") == ["obs/time"]


@pytest.mark.parametrize("env", [ENV, f"{ENV} env_workers=2", "env=wrapping:labelled_batch"])
def test_every_way_to_step_collects_only_the_chosen_keys(env):
    keys = "observation_keys=[time,arm/angle]", "actors=1", "envs_per_actor=2", "ppo.rollout_length=8"
    with closing(rollout_of(*env.split(), *keys)) as rollout:
        assert rollout.collect()["obs"][:LENGTH, 0].tolist() == [[7, 0], [7, 1], [7, 2]]


def untrained(*keys):
    config, spaces = resolve(ENV, "wrappers=wrapping:Times", *keys)
    with closing(TrainState(config, spaces, Hardware("cpu", "eager"), None)) as state:
        path = Path(f"{len(spaces.observation)}.safetensors")
        state.policy_snapshot().write(path)
    return Checkpoint.read(path)


def test_a_policy_takes_the_whole_observation_or_only_its_keys():
    policy = Policy(untrained("observation_keys=time", "critic_keys=secret"), False, None)
    whole, _ = Labelled().reset()
    assert policy.act(whole) == policy.act({key: whole[key] for key in ("time", "action_mask")}) == 1


def test_wrapped_episodes_are_filmed_and_recorded_and_value_a_policy_with_fewer_keys():
    logger, target = untrained("observation_keys=[time,secret]"), untrained("observation_keys=time")
    played = evaluate(logger, 12, 0, True, None, record=Path("log"), video=Path("clip.gif"))
    assert played.mean_return == 2 * LENGTH and Path("clip.gif").exists()
    result = distrl.ope("log", target.path, estimators=["is"], gamma=1.0)
    assert result.summary["is"]["v_target"] == pytest.approx(2 * LENGTH)
