from contextlib import closing

import ale_py
import gymnasium
import numpy as np
import pytest
from builders import mean_return, model_and_collector, resolve, rollout_of
from commands import rows

import distrl
from distrl.connectors.inputs import InputBuilder
from distrl.envs.source import EnvSource


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "keys"), [("ppo-atari", {}), ("ppo-atari-envpool", {}), ("ppo-atari", {"env": "ALE/Pong-v5"})]
)
def test_an_atari_preset_trains_and_evaluates_and_sends_each_frame_once(preset, keys):
    ppo = {"batch_size": 128, "minibatch_size": 128, "epochs": 1, "max_lag": 0}
    distrl.train(preset, **keys, steps=128, ppo=ppo, actors=1, run_dir="run")
    last = rows("run")[-1]
    frames = last["received_steps"] / 32 * (3 + 32 + 1)  # with those before and after a fragment's steps
    assert 1 < last["received_bytes"] / (frames * 84 * 84) < 1.01
    assert mean_return("run", 1, max_steps=200) < 0  # the opponent has scored by then


@pytest.mark.slow
def test_the_stacked_frames_are_those_of_the_simulators_own_stack():
    model, rollout = model_and_collector("ppo-atari", "envs_per_actor=2", "ppo.rollout_length=10")
    peer = ale_py.AtariVectorEnv("pong", 2, stack_num=4, num_threads=1)
    stack, _ = peer.reset(seed=7)
    for number in range(3):
        fragment = rollout.collect()
        seen = InputBuilder(model.parts.views, model.parts.connectors)(fragment).steps["obs"]
        assert seen.dtype == np.uint8
        for t, (ours, action) in enumerate(
            zip(seen.reshape(10, 2, 84, 84, 4), fragment["action"], strict=True)
        ):
            if number or t >= 3:  # before the start the simulator has black frames, and a view the first
                np.testing.assert_array_equal(ours, stack.transpose(0, 2, 3, 1))
            stack, *_ = peer.step(action)


@pytest.mark.parametrize("game", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_actions_are_as_sticky_as_the_games_id_is_registered(game):
    def frames(envs):
        with closing(envs):
            envs.reset(seed=0)
            return np.ravel([envs.step(np.array([2 + step % 2]))[0] for step in range(40)])

    ours = frames(EnvSource(f"atari:{game}", {}).vector(1))
    peers = {
        chance: frames(ale_py.AtariVectorEnv("pong", 1, stack_num=1, repeat_action_probability=chance))
        for chance in (0.0, 0.25)
    }
    alike = [chance for chance, theirs in peers.items() if np.array_equal(ours, theirs)]
    assert alike == [gymnasium.spec(game).kwargs["repeat_action_probability"]]


@pytest.mark.slow
def test_envpool_learns_cartpole():
    run = distrl.train("ppo-cartpole", env="envpool:CartPole-v1", deterministic=True)
    assert run.summary["env_steps"] < 300_000
    assert mean_return(run.dir) > 400


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("env=atari:Brakeout", "Did you mean 'Breakout'"),
        ("env=atari:Pong-v3", "the versions v0, v4 and v5"),
        ("env=envpool:Pong-v4", "Did you mean 'Pong-v5'"),
        ("env=envpool:Pong-v5 env_args.stack=1", "Did you mean 'stack_num'"),
        ("env=atari:Pong env_args.num_envs=4", "set by distrl"),
    ],
)
def test_a_wrong_game_or_option_is_refused(arguments, message):
    with pytest.raises(distrl.InputError, match=message):
        resolve(*arguments.split())


@pytest.mark.parametrize(("keys", "threads"), [((), 3), (("env_args.num_threads=2",), 2)])
def test_each_half_of_a_busy_simulator_gets_the_cores_that_the_policy_leaves(keys, threads):
    sizes = ("actors=1", "envs_per_actor=8192", "ppo.rollout_length=1")
    with closing(rollout_of("env=envpool:Pendulum-v1", *sizes, *keys, cores=4)) as rollout:
        assert [part.envs._envs._envs.config["num_threads"] for part in rollout._groups] == [threads] * 2
