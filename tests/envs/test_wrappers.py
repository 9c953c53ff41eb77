from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from builders import resolve, rollout_of

from distrl.agent.recorder import origin_of
from distrl.agent.resolution import Request
from distrl.config.sources import from_command_line
from distrl.config.validation import validate
from distrl.core import consent
from distrl.core.errors import InputError
from distrl.core.trust import UntrustedCode
from distrl.envs.source import EnvSource

GYM = "gymnasium.wrappers"
BATCH = "env=batched_envs:synchronous"
PAIR = "env=wrapping:Pair observation_keys=time"


def rewards_of(*keys):
    with closing(rollout_of(*keys, "actors=1", "envs_per_actor=2", "ppo.rollout_length=6")) as rollout:
        fragment = rollout.collect()
    return set(fragment["reward"][fragment["valid"]].tolist())


@pytest.mark.parametrize(
    ("env", "wrappers", "reward"),
    [
        ("env=CartPole-v1", "[{wrapping:Times: {factor: 3}}, wrapping:plus_one]", 4),
        ("env=CartPole-v1", "[wrapping:plus_one, {wrapping:Times: {factor: '3'}}]", 6),
        ("env=CartPole-v1", f"{{{GYM}:ClipReward: {{max_reward: '0.5'}}}}", 0.5),
        ("env=CartPole-v1 env_workers=2", "wrapping:Times", 2),
        ("env=envpool:CartPole-v1", "wrapping:Times", 2),
        (BATCH, f"{{{GYM}.vector:ClipReward: {{max_reward: 0.5}}}}", 0.5),
        (PAIR, "wrapping:TenEach", 10),
    ],
)
@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_every_way_to_step_applies_the_wrappers_innermost_first(env, wrappers, reward):
    assert rewards_of(*env.split(), f"wrappers={wrappers}") == {reward}


def test_arguments_keep_their_types_and_a_list_serves_for_a_tuple():
    for shape in ("[2, 2]", "(2, 2)"):
        config, spaces = resolve(
            "env=CartPole-v1", f"wrappers={{{GYM}:ReshapeObservation: {{shape: {shape}}}}}"
        )
        assert spaces.observation[0].shape == (2, 2)
        assert type(config).model_validate(config.plain()) == config


@pytest.mark.parametrize(
    ("env", "wrappers", "message"),
    [
        ("", "FlattenObs", f"module:Class. Did you mean '{GYM}:FlattenObservation'"),
        ("", f"{GYM}.TimeLimit", f"Did you mean '{GYM}:TimeLimit'"),
        ("", f"{GYM}:TimeLimt", "no such class. Did you mean 'TimeLimit'"),
        ("", "nowhere:Wrapper", "there is no module 'nowhere'"),
        ("", f"{GYM}:TimeLimit", "missing a required argument: 'max_episode_steps'"),
        ("", "{wrapping:Times: {factr: 2}}", "'factr'. It takes: factor"),
        ("", "{wrapping:Times: {factor:2}}", "a space after each colon"),
        ("", "[{wrapping:Times: 2}]", "wrappers.0 is .* such as {gymnasium.wrappers:TimeLimit"),
        ("", "wrapping:forgetful", "was given a single environment, but returned NoneType"),
        ("", f"{GYM}:NormalizeObservation", "running statistics"),
        ("", f"[{GYM}:NormalizeReward, wrapping:Times]", "running statistics"),
        ("", f"{GYM}.vector:ClipReward", f"is a single environment. Use {GYM}:ClipReward"),
        (BATCH, f"{GYM}.vector:NormalizeObservation", "running statistics"),
        (BATCH, f"{GYM}:FlattenObservation", f"Use {GYM}.vector:FlattenObservation"),
        (BATCH, "wrapping:Times", "is for a single environment, but `env` is a batched simulator"),
        ("env=batched_envs:isaac", f"{GYM}:ClipAction", "`env` is a batched simulator"),
        (PAIR, "wrapping:Times", "BaseParallelWrapper"),
        ("env=distrl/TicTacToe-v0", "wrapping:Times", "would miss the wrapper Times"),
    ],
)
def test_a_wrapper_that_does_not_fit_is_refused_with_the_fix(env, wrappers, message):
    with pytest.raises(InputError, match=message):
        resolve(*(env or "env=CartPole-v1").split(), f"wrappers={wrappers}")


def test_a_file_may_name_wrappers_but_no_other_code(monkeypatch):
    def source(entry):
        monkeypatch.setattr(consent, "_given", set())
        Path("config.yaml").write_text(f"env: CartPole-v1\nwrappers:\n  - {entry}")
        return EnvSource.of(validate(from_command_line(["config.yaml"])))

    assert source(f"{GYM}:TimeAwareObservation").single().observation_space.shape == (5,)
    for entry in ("shutil:rmtree", "copy:deepcopy", f"{GYM}:RecordVideo: {{video_folder: made}}"):
        with pytest.raises(UntrustedCode, match=r"wrapper .* set DISTRL_TRUST="):
            source(entry)


def test_a_wrappers_code_and_arguments_tell_runs_and_recordings_apart():
    def request(factor, *keys):
        Path("own_scale.py").write_text(
            "import gymnasium\nclass Scale(gymnasium.RewardWrapper):\n"
            f"    def reward(self, reward):\n        return reward * {factor}\n"
        )
        made = Request(from_command_line(["env=CartPole-v1", *keys]))
        return made.code_digest, origin_of(made.new_run)

    (first, origin), (edited, other) = (request(factor, "wrappers=own_scale:Scale") for factor in (2, 30))
    assert first != edited and "code was changed" in origin.difference(other)
    assert "with the wrappers" in origin.difference(request(2)[1])


def test_a_search_plans_through_a_wrapper_that_remembers():
    stack = f"{{{GYM}:FrameStackObservation: {{stack_size: 2}}}}"
    keys = "env=CartPole-v1", "algorithm=alphazero", "alphazero.simulations=2", "envs_per_actor=1", "actors=1"
    with closing(rollout_of(*keys, f"wrappers=[{stack}, wrapping:Times]")) as rollout:
        assert np.all(rollout.collect()["reward"] == 2)
