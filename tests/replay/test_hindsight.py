"""What the replay gives with hindsight, from real fragments, against a naive reading of each episode."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import model_and_collector, random_fragment
from goal_envs import PLACES, STEPS, Walk

from distrl.actor.rollout import Rollout
from distrl.checkpoint.call_history import StoredCall
from distrl.connectors import Connector
from distrl.core.errors import InputError
from distrl.core.interfaces import Hardware
from distrl.core.rank_batches import AFTER_GAP
from distrl.core.specs import ArraySpec, Column
from distrl.learner.state import TrainState
from distrl.replay.buffer import HOST, STEP, ReplayBuffer
from distrl.replay.futures import FutureIndex
from distrl.telemetry.catalog import ACTOR_PHASES
from distrl.telemetry.stopwatch import Stopwatch

NEVER_LEARNS = ("hindsight=true", "algorithm=ddpg", "ddpg.warmup_steps=1e9", "network.hidden=[4]")
GAMMA = 0.9


def filled(*keys, env="Walk", fragments=24, **arguments):
    """A learner that two actors have sent short fragments to, and one of those actors."""
    model, first = model_and_collector(
        *(f"env=goal_envs:{env}", f"env_args={json.dumps(arguments)}", *NEVER_LEARNS, f"gamma={GAMMA}"),
        *("ddpg.rollout_length=4", "ddpg.replay_size=200", "envs_per_actor=3", "env_workers=0"),
        *("normalize_observations=false", "network.encoder=none", *keys),
    )
    actors = [first]
    if env[0].isupper() and env != "TensorWalks":  # actors in one process would share a simulator
        actors.append(Rollout(model._config, model.spaces, 100, Stopwatch(*ACTOR_PHASES)))
        actors[1].load(model.parameters)
    for source in np.random.default_rng(0).integers(len(actors), size=fragments).tolist():
        model.update(replace(actors[source].collect(), source=source))
    return model, first


def drawn(model, size=100):
    sampler = model._learning._sampler
    rows = sampler.draw(range(2), size)
    return rows.flatten().numpy(), sampler._goal_rows, sampler.transitions(rows)


def step_at(model, row):
    return STEPS[int(model._learning._buffer.get("obs/number", np.array([row]))[0, 0])]


def assert_matches_episodes(model, arguments, n_step=1, change=lambda reward: reward, can_end=True):
    (rows, goal_rows, steps), env = drawn(model), Walk(**arguments)
    buffer, scale = model._learning._buffer, model._learning._sampler.scales["reward"]
    assert 0.6 < (goal_rows >= 0).mean() < 0.9
    for index, (row, goal_row) in enumerate(zip(rows, goal_rows, strict=True)):
        episode, t = step_at(model, row)
        goal, stop = episode.goal, t + n_step
        if goal_row >= 0:
            later_episode, later = step_at(model, goal_row)
            assert later_episode is episode and later > t
            goal, stop = episode.places[later], min(stop, later)
        total, taken, has_ended = 0.0, 0, False
        while t + taken < stop and not has_ended and buffer.get("kind", np.array([row]))[0] == STEP:
            reached, info = episode.places[t + taken + 1] == goal, episode.infos[t + taken]
            reward = change(env.reward(reached, info)) - 5 * episode.crashed[t + taken]
            total += GAMMA**taken * scale.scaled(np.float32(reward))
            taken, row = taken + 1, buffer.get("next", np.array([row]))[0]
            has_ended = episode.crashed[t + taken - 1] or (reached and env.ends != "never" and can_end)
        assert steps.reward[index, 0].item() == pytest.approx(total, abs=1e-5)
        assert steps.discount[index, 0].item() == pytest.approx(0 if has_ended else GAMMA**taken)
        for inputs, time in ((steps.inputs, t), (steps.next_inputs, t + taken)):
            seen = inputs["obs"][index].numpy()
            assert STEPS[int(seen[-1])] == (episode, time)
            goals = [env.goal_at(place) for place in (episode.places[time], goal)]
            assert seen[:-1].tolist() == [value for one in goals for value in as_input(one)]


def as_input(goal):
    if isinstance(goal, dict):
        return [*np.eye(PLACES)[goal["at"]], 1.0]
    return np.eye(PLACES)[goal - 1].tolist() if isinstance(goal, int) else goal.ravel().tolist()


@pytest.mark.parametrize(
    ("n_step", "arguments"),
    [
        (1, {}),
        (3, {"ends": "told", "costs": True, "crashes": True}),
        (3, {"ends": "untold", "form": "listed", "costs": True, "goal": "discrete"}),
        (1, {"ends": "told", "form": "single", "costs": True, "goal": "nested"}),
        (4, {"form": "single", "crashes": True, "goal": "image"}),
    ],
)
def test_drawn_steps_are_those_of_the_episodes_with_a_later_goal(n_step, arguments):
    model, _ = filled(f"ddpg.n_step={n_step}", f"ddpg.prioritized={n_step == 4}", **arguments)
    assert model._learning._buffer.tail > 0
    assert_matches_episodes(model, arguments, n_step)


@pytest.mark.parametrize("env", ["synchronous", "TensorWalks"])
def test_a_batched_simulator_is_relabelled_too(env):
    arguments = {"costs": True, "ends": "told"}
    assert_matches_episodes(filled(env=env, **arguments)[0], arguments)


def test_recency_does_not_let_old_steps_into_sums_of_rewards():
    sampler = filled("ddpg.n_step=3", "ddpg.recency=1")[0]._learning._sampler
    assert sampler.draw(range(100), 100).min() >= sampler._buffer.head // 2 > 0


def test_a_reward_wrapper_changes_the_new_rewards_too():
    model, _ = filled("wrappers=goal_envs:Tripled", costs=True)
    assert_matches_episodes(model, {"costs": True}, change=lambda reward: 3 * reward - 1)


def test_an_end_that_a_wrapper_prevents_does_not_come_in_hindsight():
    model, _ = filled("wrappers=goal_envs:NeverEnds", ends="told")
    assert_matches_episodes(model, {"ends": "told"}, can_end=False)


def test_a_wrapper_that_scales_only_rewards_of_success_stops_the_run():
    with pytest.raises(InputError, match=r"was 20, where compute_reward gives 2, .* reach their goal"):
        filled("wrappers=goal_envs:Scaled")


def test_a_reward_beyond_compute_reward_is_reported_once(caplog):
    filled(crashes=True, fragments=60)
    assert caplog.text.count("Hindsight gives such a step the same difference") == 1


@pytest.mark.parametrize(("form", "is_one_call"), [("batched", True), ("listed", True), ("single", False)])
def test_a_function_that_takes_batches_is_called_once_for_a_draw(form, is_one_call):
    model, _ = filled(form=form, costs=True, fragments=4)
    (env,) = model.parts.goal_env._called
    before, (_, goal_rows, _) = env.calls, drawn(model)
    assert env.calls - before == (1 if is_one_call else (goal_rows >= 0).sum())


def test_the_runs_calls_reach_the_learners_environment_once():
    model, actor = filled(fragments=1)
    model.progress.note_call(model.progress.calls.plus([StoredCall.of("set_prize", [3.0], {})]))
    model.update(actor.collect())
    (env,) = model.parts.goal_env._called
    assert env.prize == 3
    env.prize = 2
    model.update(actor.collect())
    assert env.prize == 2


def test_a_key_of_the_info_that_is_first_read_later_is_named():
    model, _ = filled(env="ReadsLate", fragments=2)
    model.parts.goal_env._called[0].prize = 7
    with pytest.raises(InputError, match=r"hindsight_info=\[late\]"):
        drawn(model)
    model, _ = filled("hindsight_info=late", env="ReadsLate", fragments=2)
    model.parts.goal_env._called[0].prize = 7
    assert drawn(model)[2].reward.any()


class Relative(Connector):
    def setup(self, columns):
        return columns | {"obs/relative": Column((2,))}

    def observation(self, obs, carry):
        return obs | {"obs/relative": obs["obs/desired_goal"] - obs["obs/achieved_goal"]}


def test_connectors_views_and_critics_see_only_the_new_goal(monkeypatch):
    monkeypatch.setattr("goal_envs.Relative", Relative, raising=False)
    model, _ = filled(
        "connectors=goal_envs:Relative", "views.obs=-2:0", "network.encoder=toy_networks:Listener"
    )
    rows, goal_rows, steps = drawn(model)
    goals = [
        step_at(model, row)[0].goal
        if later < 0
        else step_at(model, later)[0].places[step_at(model, later)[1]]
        for row, later in zip(rows, goal_rows, strict=True)
    ]
    for seen in (steps.inputs["obs"], steps.next_inputs["obs"]):  # [row, shift, value]
        assert seen.shape == (200, 3, 7)
        assert (seen[..., 2] == torch.tensor(goals)[:, None]).all()
        assert (seen[..., 5] == seen[..., 2] - seen[..., 0]).all()

    model, _ = filled("critic_keys=achieved_goal")
    rows, goal_rows, steps = drawn(model)
    new = goal_rows >= 0
    achieved = model._learning._buffer.get("obs/achieved_goal", np.concatenate([rows, goal_rows[new]]))
    assert steps.inputs["obs"].shape == (200, 3)
    assert steps.inputs["state/critic"].tolist() == achieved[:200].tolist()
    assert steps.inputs["obs"][new, :2].tolist() == achieved[200:].tolist()


def test_a_goal_that_never_changes_does_not_squash_the_new_ones():
    model, actor = filled("normalize_observations=true", fragments=0)
    for _ in range(10):
        fragment = actor.collect()
        fragment["obs/desired_goal"][:] = fragment["final_obs/desired_goal"][:] = [99, 1]
        fragment["reward"][:] = 0
        model.update(fragment)
    goals = drawn(model)[2].inputs["obs"][:, 2]
    assert len(goals.unique()) == PLACES + 1 and goals.abs().max() < 2
    # No real step was rewarded, yet the reward for a goal is not clipped to some default size.
    assert model._learning._sampler.scales["reward"].size == 2


def test_a_resumed_learner_draws_the_same_steps_and_knows_how_episodes_end():
    model, _ = filled("ddpg.n_step=2", ends="untold", costs=True, crashes=True)
    store = model.replay_store
    blocks = [store.block(number) for number in reversed(store.numbers())]
    resumed = TrainState(
        model._config, model.spaces, Hardware("cpu", "traced"), model.snapshot(), lambda *_: blocks
    )
    torch.testing.assert_close(tuple(drawn(resumed)[2]), tuple(drawn(model)[2]))


def random_buffer(rng, capacity):
    columns = {"obs": ArraySpec((4,), "float32")}, {"reward": ArraySpec((), "float32")}
    buffer = ReplayBuffer(capacity, *columns, HOST)
    for _ in range(rng.integers(1, 60)):
        fragment = random_fragment(rng, 3, 2)
        gap = {AFTER_GAP: np.ones(1)} if rng.random() < 0.2 else {}
        buffer.add(replace(fragment, arrays=fragment.arrays | gap, source=int(rng.integers(3))))
        yield buffer


@pytest.mark.parametrize("seed", range(6))
def test_every_later_row_of_an_episode_is_equally_likely_across_gaps_and_overwriting(seed):
    index = None
    for buffer in random_buffer(np.random.default_rng(seed), 40 + 50 * seed):
        index = index or FutureIndex(buffer, {"obs": "obs"})
        index.refresh()
    kinds, links = (buffer.tensors[name].numpy() for name in ("kind", "next"))
    assert buffer.head - index._end <= buffer.size / 64
    for first in range(buffer.tail, buffer.head):
        row, later = first, []
        while (
            kinds[row % buffer.capacity] == STEP and (row := int(links[row % buffer.capacity])) < index._end
        ):
            later.append(row)
        count = 2 * max(len(later), 1)
        found = index.draw_later(np.full(count, first), (np.arange(count) + 0.5) / count)
        assert Counter(found.tolist()) == dict.fromkeys(later or [-1], 2)


def test_steps_after_which_nothing_moves_are_seldom_drawn():
    spec = ArraySpec((1,), "float32")
    buffer = ReplayBuffer(100, {"achieved": spec, "desired": spec}, {}, HOST)
    achieved = np.float32([[0, 0], [0, 0], [0, 1], [0, 1]])[..., None]  # the second moves in its second step
    arrays = {"achieved": achieved, "desired": np.ones_like(achieved), "valid": np.ones((3, 2), bool)}
    arrays |= dict.fromkeys(("terminated", "truncated"), np.zeros((3, 2), bool))
    arrays |= dict.fromkeys(("final_achieved", "final_desired"), achieved[0, :0])
    buffer.add(replace(random_fragment(np.random.default_rng(0), 3, 2), arrays=arrays))
    (index := FutureIndex(buffer, {"desired": "achieved"})).refresh()
    counts = np.bincount(index.draw_steps((np.arange(212) + 0.5) / 212), minlength=8)
    assert counts.tolist() == [2, 102, 2, 102, 2, 2, 0, 0]
