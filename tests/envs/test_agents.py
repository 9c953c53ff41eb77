import importlib
import json
from collections import defaultdict

import numpy as np
import pytest
from builders import model_and_collector
from lessons import Shifts

import distrl
from distrl.agent.policy import Policy
from distrl.envs.groups import open_group


@pytest.mark.slow
def test_a_loaded_policy_plays_by_dicts_or_by_agent_as_eval_does(commands):
    distrl.train(env="lessons:Shifts", steps=3000, network={"memory": 8}, run_dir="run", actors=2)
    together, apart, env, total = distrl.load_policy("run"), distrl.load_policy("run"), Shifts(), 0
    for seed in range(20):
        observations, _ = env.reset(seed=seed)
        together.reset(), apart.reset()
        while env.agents:
            living = {agent: observations[agent] for agent in env.agents}
            actions = together.act(living)
            assert actions == {agent: apart.act(seen, agent=agent) for agent, seen in living.items()}
            observations, rewards, *_ = env.step(actions)
            total += sum(rewards.values())
    assert json.loads(commands.run("eval", "run", "--json").out)["mean_return"] == pytest.approx(total / 80)
    with pytest.raises(distrl.InputError, match="has no agent 'e'"):
        apart.act(0, agent="e")
    with pytest.raises(distrl.InputError, match="agent=name"):
        apart.act(0)


def test_a_carry_is_cleared_when_its_agent_leaves_in_training_and_after():
    model, rollout = model_and_collector("env=lessons:Shifts", "action_connectors=random_envs:CountSteps")
    assert set(rollout.collect()["episode_return"]) == {0, 1}
    policy = Policy(model.policy_snapshot(), False, None)
    present = ["a", "ab", "b", "ab"]
    assert [policy.act(dict.fromkeys(agents, 3)) for agents in present] == [
        {"a": 0},
        {"a": 1, "b": 0},
        {"b": 1},
        {"a": 0, "b": 2},
    ]


def test_steps_and_episodes_count_for_each_agent_who_is_there():
    _, rollout = model_and_collector("env=lessons:Shifts", "envs_per_actor=1", "ppo.rollout_length=12")
    fragment = rollout.collect()
    assert fragment["valid"][:6].T.tolist() == [[0 <= t - first < 3 for t in range(6)] for first in range(4)]
    assert (fragment.steps, fragment["episode_length"].tolist()) == (24, [3] * 8)


@pytest.mark.parametrize("name", ["simple_adversary_v3", "simple_spread_v4"])
def test_the_two_forms_of_one_environment_give_each_agent_the_same_steps(name):
    def steps_of(env):
        group, steps = open_group(env), defaultdict(list)
        group.reset(3)
        while group.observations:
            actions = {agent: (len(steps[agent]) + len(agent)) % 5 for agent in group.observations}
            for agent, step in group.step(actions).items():
                steps[agent].append(step[:4])
        return steps

    module = importlib.import_module(f"mpe2.{name}")
    at_once, in_turns = steps_of(module.parallel_env()), steps_of(module.env())
    assert [len(one) for one in at_once.values()] == [25] * 3
    np.testing.assert_equal(dict(in_turns), dict(at_once))
