"""What `step` may return, on every path that steps an environment."""

import sys
from contextlib import closing

import numpy as np
import pytest
from builders import model_and_collector, resolve, rollout_of
from gymnasium.vector import AutoresetMode

from distrl.agent.policy import Policy
from distrl.agent.resolution import Request
from distrl.config.sources import from_command_line
from distrl.core.errors import RunError
from distrl.evaluation.episodes import evaluate

PATHS = {
    "loop": ("env=untidy_envs:Three", "env_workers=0"),
    "agents": ("env=untidy_envs:Pair", "env_workers=0"),
    **{mode.value: (f"env=untidy_envs:Three{mode.value}-v0",) for mode in AutoresetMode},
    **({"workers": ("env=untidy_envs:Three", "env_workers=1")} if sys.platform == "linux" else {}),
}
SMALL = ("actors=1", "envs_per_actor=2", "ppo.rollout_length=12")
on_every_path = pytest.mark.parametrize("path", PATHS)


def collected(*arguments):
    with closing(rollout_of(*SMALL, *arguments)) as rollout:
        return rollout.collect()


def evaluated(*arguments):
    model, _ = model_and_collector(*SMALL, *arguments)
    result = evaluate(model.policy_snapshot(), 2, 0, False, None)
    return result.mean_return, result.mean_length


@on_every_path
def test_a_flag_of_none_is_false(path):
    fragment = collected(*PATHS[path], "env_args.no=null")
    assert set(fragment["episode_length"]) == {3} and not fragment["truncated"].any()


@pytest.mark.parametrize("path", ["loop", "agents"])
def test_evaluation_reads_untidy_steps_as_training_does(path):
    assert evaluated(*PATHS[path], "env_args={'no': null, last: none, plain: true}") == (3, 3)


@pytest.mark.parametrize("path", ["loop", "NextStep"])
def test_a_flag_of_nan_is_refused(path):
    with pytest.raises(RunError, match="terminated should be true or false, not NaN"):
        collected(*PATHS[path], "env_args.no=.nan")


@on_every_path
@pytest.mark.parametrize(("last", "kept"), [("nan", 7), ("outside", 9)])
def test_a_part_of_a_terminal_observation_that_cannot_be_read_keeps_its_last_value(path, last, kept):
    fragment = collected(*PATHS[path], f"env_args.last={last}")
    assert set(fragment["episode_return"]) == {3}
    assert set(map(tuple, fragment["final_obs"])) == {(kept, 0, 0, 1)}  # `x`, then `t` one-hot


@pytest.mark.parametrize("path", ["loop", "agents", "NextStep", "SameStep"])
def test_the_observation_at_a_time_limit_must_be_real_since_the_value_goes_on_from_it(path):
    with pytest.raises(RunError, match=r"observation\['x'\] holds NaN"):
        collected(*PATHS[path], "env_args={last: nan, cut: true}")


@pytest.mark.parametrize("path", [name for name in PATHS if name.islower()])
def test_a_plain_number_will_do_for_a_box_of_one(path):
    assert collected(*PATHS[path], "env_args.plain=true")["obs"][:4, 0, 0].tolist() == [5, 6, 7, 5]


def test_one_number_may_come_in_brackets_or_not_within_one_batch():
    model, _ = model_and_collector(*SMALL, *PATHS["loop"])
    read = model.parts.reader.observations.listed([{"x": 1.5, "t": [1]}, {"x": np.ones(1), "t": 2}])
    assert (read["obs/x"].tolist(), read["obs/t"].tolist()) == ([[1.5], [1]], [1, 2])
    assert Policy(model.policy_snapshot(), False, None).act({"x": 1.5, "t": 0}) in (0, 1)


@on_every_path
def test_a_mask_that_only_a_step_gives_stops_the_run(path):
    with pytest.raises(RunError, match=r"Return one from every reset\(\) too, or set action_mask=none"):
        collected(*PATHS[path], "env_args.mask_at=2")


def test_a_late_mask_is_ignored_on_request_also_over_the_config_of_the_run_that_it_stopped(tmp_path):
    keys = (*PATHS["loop"], "env_args.mask_at=2")
    assert collected(*keys, "action_mask=none").steps == 24
    (tmp_path / "stopped.yaml").write_text(resolve(*keys)[0].model_dump_json())
    assert Request(from_command_line(["stopped.yaml"])).new_run.refuse_late_mask
    assert collected("stopped.yaml", "action_mask=none").steps == 24


@pytest.mark.parametrize(("returns_at", "lives"), [(99, [2, 6]), (4, [2, 2, 6])])
def test_a_finished_agent_that_stays_in_agents_has_no_more_episodes(returns_at, lives):
    keys = ("env=untidy_envs:Lingering", f"env_args.returns_at={returns_at}", "env_workers=0")
    fragment = collected(*keys)
    assert sorted(fragment["episode_return"]) == sorted(fragment["episode_length"]) == sorted(lives * 4)
    assert evaluated(*keys) == (np.mean(lives), 6)
