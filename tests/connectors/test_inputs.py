"""The batched connectors and views, through real fragments, against a naive version that sees one episode."""

import json

import numpy as np
import pytest
import torch
from builders import model_and_collector
from gymnasium import spaces
from naive_reading import ENVS, assert_sees, lives_by_slot, naive_columns, random_views
from random_envs import Wanderer

from distrl.agent.policy import Policy
from distrl.agent.spec import AgentSpec
from distrl.compute.inputs import DeviceInputs
from distrl.compute.transfer import Uploader
from distrl.connectors.inputs import InputBuilder
from distrl.core.fragment import merge


def assert_a_device_builds_the_same(builder, fragment):
    seen, inputs = builder(fragment), DeviceInputs(builder)
    uploaded = Uploader(torch.device("cpu")).arrays(inputs.stored(fragment) | inputs.current(fragment))
    steps = {name: torch.zeros_like(torch.tensor(values)) for name, values in seen.steps.items()}
    bootstraps = inputs(uploaded, steps)
    for built, expected in ((steps, seen.steps), (bootstraps, seen.bootstraps)):
        np.testing.assert_equal({name: tensor.numpy() for name, tensor in built.items()}, expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("env", ENVS)
def test_acting_and_training_see_what_a_naive_reading_of_each_episode_gives(env, seed):
    rng = np.random.default_rng([seed, ENVS.index(env)])
    views, length, count = random_views(rng), rng.choice([1, 2, 5, 16]), rng.integers(1, 4)
    arguments = {
        "layout": int(rng.integers(1000)),
        "longest": int(rng.choice([1, 4, 12])),
        "camera": [2, 3, 4],
    }
    model, rollout = model_and_collector(
        *(f"env=random_envs:{env}", f"env_args={json.dumps(arguments)}", f"views={json.dumps(views)}"),
        *(f"envs_per_actor={count}", f"ppo.rollout_length={length}", "normalize_observations=true"),
        *("connectors=[preprocess, random_envs:RunningSum]", "rewards.bonus=1", "ppo.epochs=1"),
        *("network.encoder=toy_networks:Listener", "central_critic=false"),
        mode="eager",  # there is one update, so a trace would never be run
    )
    parts, acted_on, explore = model.parts, [], rollout._acting.explore
    rollout._acting.explore = lambda inputs: (
        acted_on.append({n: x.copy() for n, x in inputs.items()}) or explore(inputs)
    )
    fragments = [rollout.collect()]
    first_row = len(acted_on)
    model.update(fragments[0])  # so that the statistics change under the episodes that are running
    rollout.load(model.parameters)
    fragments += [rollout.collect() for _ in range(40 // length)]
    lives, sample = lives_by_slot(env, count), Wanderer(**arguments)
    steps = [
        iter(
            [
                (life, columns, t)
                for life in own
                for columns in [naive_columns(life, sample, model.parameters.statistics)]
                for t in range(len(life.actions))
            ]
        )
        for own in lives
    ]
    for number, fragment in enumerate(fragments):
        AgentSpec(model._config, model.spaces).fragment_spec.check(fragment)
        seen, ends = InputBuilder(parts.views, parts.connectors)(fragment), len(lives)
        assert_a_device_builds_the_same(InputBuilder(parts.views, parts.connectors), fragment)
        for time, slot in zip(*fragment["valid"].nonzero(), strict=True):
            life, columns, t = next(steps[slot])
            assert seen.steps.keys() >= views.keys()
            assert_sees(seen.steps, time * len(lives) + slot, views, columns, t)
            if (row := number * length + time) >= first_row:
                assert_sees(acted_on[row], slot, views, columns, t)
            if "action_mask" in life.infos[t]:
                mask = life.infos[t]["action_mask"]
                np.testing.assert_array_equal(fragment["action_mask"][time, slot], mask)
                assert (columns["action"][t][: len(mask)] <= mask).all()
            assert fragment.done[time, slot] == (life.is_over and t == len(life.actions) - 1)
            if fragment.done[time, slot]:
                assert_sees(seen.bootstraps, ends, views, columns, t + 1)
                assert fragment["episode_return"][ends - len(lives)] == pytest.approx(sum(life.rewards))
                ends += 1
            elif time == length - 1:
                assert_sees(seen.bootstraps, slot, views, columns, t + 1)


@pytest.mark.parametrize("seed", range(5))
def test_merged_fragments_read_as_they_do_apart(seed):
    views = random_views(np.random.default_rng(seed)) | {"later": {"column": "obs", "shift": [-2, 3]}}
    model, rollout = model_and_collector(
        *(
            "env=random_envs:Crowd",
            "env_args.camera=[2, 3, 4]",
            f"views={json.dumps(views)}",
            "rewards.bonus=1",
        ),
        *("connectors=[preprocess, random_envs:RunningSum]", "network.encoder=toy_networks:Listener"),
        *("envs_per_actor=1", "ppo.rollout_length=6"),
    )
    fragments = [rollout.collect() for _ in range(3)]
    whole, *apart = (
        InputBuilder(model.parts.views, model.parts.connectors)(one).steps
        for one in (merge(fragments), *fragments)
    )
    for name, values in whole.items():
        side_by_side = np.hstack([one[name].reshape(6, 3, -1) for one in apart])
        np.testing.assert_array_equal(values.reshape(6, 9, -1), side_by_side)


EVERYTHING = (
    "connectors=[{resize: {size: 20}}, grayscale, preprocess, random_envs:RunningSum, rnd, clip_reward]",
    "views={obs/camera: '-2:0', obs: [-3, 0], action: -2, reward: '-2:-1', reward/bonus: -1}",
    *("network={memory: 6, hidden: [8], encoder_width: 8}", "rewards.bonus=1", "normalize_observations=true"),
    *("envs_per_actor=2", "ppo={rollout_length: 12, sequence_length: 4, epochs: 1, learning_rate: 0.01}"),
)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("env", ["Wanderer", "WandererNextStep-v0", "Crowd"])
def test_the_learner_and_a_loaded_policy_agree_with_the_actor_when_all_options_combine(env, seed):
    keys = (
        *(f"env=random_envs:{env}", f"env_args={{layout: {seed}, camera: [24, 22, 3]}}", *EVERYTHING),
        *(f"network.encoder={['none', 'simple'][seed % 2]}", f"network.shared={seed < 2}"),
    )
    model, rollout = model_and_collector(*keys)
    for _ in range(2):
        model.update(rollout.collect())
        rollout.load(model.parameters)
    assert model.update(rollout.collect())["behavior_kl"] < 1e-9

    _, rollout = model_and_collector(*keys)
    rollout._acting.load(model.parameters.weights.named())
    rollout._agent.load_statistics(model.parameters.statistics)
    rollout._acting.explore = rollout._acting.exploit
    rollout.collect(), rollout.collect()
    policy, space = Policy(model.policy_snapshot(), False, None), Wanderer(seed).action_space
    for life in (life for own in lives_by_slot(env, 2) for life in own):
        policy.reset()
        for t, action in enumerate(life.actions):
            reward, agent = life.rewards[t - 1] if t else None, "ann" if env == "Crowd" else None
            again = policy.act(life.observations[t], life.infos[t], reward=reward, agent=agent)
            assert space.contains(again)
            np.testing.assert_allclose(spaces.flatten(space, again), spaces.flatten(space, action), atol=1e-4)
