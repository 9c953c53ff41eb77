import json

import pytest
from builders import model_and_collector, resolve
from lessons import Shifts

import distrl
from distrl.agent.policy import Policy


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
    with pytest.raises(distrl.InputError, match="knows no agent 'e'"):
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


@pytest.mark.parametrize(
    ("env", "message"),
    [("taking_turns", "parallel form"), ("Unequal", "'a' .* and 'b' .* different spaces")],
)
def test_agents_that_cannot_share_a_policy_are_refused(env, message):
    with pytest.raises(distrl.InputError, match=message):
        resolve(f"env=lessons:{env}")
