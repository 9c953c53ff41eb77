from contextlib import closing

import numpy as np
import pytest
from builders import model_and_collector, rollout_of

from distrl.core.errors import InputError, RunError

COUNTERS = ["Counter", "CounterNextStep-v0", "CounterSameStep-v0", "CounterDisabled-v0"]


@pytest.mark.parametrize("length", [1, 4, 25])
@pytest.mark.parametrize("name", COUNTERS)
def test_fragments_hold_every_real_step_and_no_other(name, length):
    _, rollout = model_and_collector(
        f"env=toy_envs:{name}", "envs_per_actor=3", f"ppo.rollout_length={length}"
    )
    expected_step, rewards, ended = np.zeros(3), [], 0
    for _ in range(100 // length):
        fragment = rollout.collect()
        episodes = zip(
            fragment["final_obs"], fragment["episode_return"], fragment["episode_length"], strict=True
        )
        for t, env in zip(*np.nonzero(fragment["valid"]), strict=True):
            step, episode_length, cut = fragment["obs"][t, env]
            over = step + 1 == episode_length
            assert step == expected_step[env]
            assert fragment["reward"][t, env] == step + 1
            assert fragment["terminated"][t, env] == (over and not cut)
            assert fragment["truncated"][t, env] == (over and cut)
            expected_step[env] = 0 if over else step + 1
            rewards.append(step + 1)
            if over:
                final_obs, total, reported_length = next(episodes)
                assert final_obs.tolist() == [episode_length, episode_length, cut]
                assert (total, reported_length) == (episode_length * (episode_length + 1) / 2, episode_length)
                ended += 1
            else:
                assert fragment["obs"][t + 1, env, 0] == step + 1
        assert next(episodes, None) is None
    assert ended > 50
    assert rollout.info.drain() == {"step": (sum(rewards), len(rewards))}


def test_cartpoles_vector_form_counts_only_steps_that_pay():
    _, rollout = model_and_collector("env=CartPole-v1")
    fragment = rollout.collect()
    assert fragment.steps == fragment["reward"].sum() < fragment["reward"].size
    np.testing.assert_array_equal(fragment["episode_return"], fragment["episode_length"])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan_obs", "observation holds NaN at index 1"),
        ("nan_reward", "a reward is NaN"),
        ("list_reward", r"a reward should be one number, not \[1.0, 2.0\]"),
        ("list_info", "info should be a dict, not list"),
        ("shape", r"observation has the shape \(3,\), but its space has \(2,\)"),
        ("old_api", r"step\(\) must return \(observation, reward, terminated, truncated, info\)"),
    ],
)
def test_a_wrong_step_is_named_without_a_traceback(fault, message):
    _, rollout = model_and_collector("env=toy_envs:Faulty", f"env_args={{fault: {fault}, at: 3}}")
    with pytest.raises(RunError, match=message) as failure:
        rollout.collect()
    assert "Traceback" not in str(failure.value)


REMEMBERING = (
    *("env=toy_envs:Counter", "ppo.rollout_length=8", "network.memory=4", "record=true"),
    "network.encoder=toy_networks:Listener",
    "views={obs: '-2:0', before: {column: action, shift: -1}, next: {column: obs, shift: '1:2'}}",
)
MOVING = ("env=Pendulum-v1", "env_args.max_episode_steps=5", "ppo.rollout_length=8", "record=true")
CARRYING = ("connectors=[carrying:Summed]", "action_connectors=[carrying:Smoothed]")


@pytest.mark.parametrize(
    ("arguments", "halved"),
    [
        (REMEMBERING, {"env_workers": 2}),
        ((*MOVING, *CARRYING), {"env_workers": 2}),
        (("ppo-atari", "envs_per_actor=4", "ppo.rollout_length=6", "precision=float32"), {}),
        (("env=envpool:Pendulum-v1", "envs_per_actor=8192", "ppo.rollout_length=3"), {}),
    ],
    ids=["views and memory", "connectors with state", "atari", "envpool"],
)
def test_two_halves_make_the_fragments_and_recordings_of_one_batch(arguments, halved):
    def played(parts, *keys):
        rollout = rollout_of("actors=1", "envs_per_actor=5", *arguments, *keys, cores=parts**2, greedy=True)
        with closing(rollout):
            assert len(rollout._groups) == parts
            fragments = [rollout.collect().arrays for _ in range(3)]
            return fragments + (rollout.recorder.chunks() if rollout.recorder else [])

    whole, halves = played(1), played(2, *(f"{key}={value}" for key, value in halved.items()))
    assert len(whole) == 3 + ("record=true" in arguments)
    for ours, theirs in zip(halves, whole, strict=True):
        assert ours.keys() == theirs.keys()
        for name in theirs:
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-4, err_msg=name, strict=True)


IMAGES = ("env=lessons:Stripes", "envs_per_actor=4", "ppo.rollout_length=4")


def test_an_actor_names_the_device_that_it_lacks():
    with pytest.raises(InputError, match="actor_device is 'cuda:99'"):
        model_and_collector(*IMAGES, "actor_device=cuda:99")
