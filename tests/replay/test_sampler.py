"""What the replay gives, from real fragments, against a naive reading of each episode."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import model_and_collector
from naive_reading import ENVS, assert_sees, in_units, naive_columns, random_views, rewards_of
from random_envs import LIVES, Wanderer

from distrl.actor.rollout import Rollout
from distrl.core.interfaces import Hardware
from distrl.learner.state import TrainState
from distrl.replay.buffer import STEP
from distrl.replay.sampler import CounterRandom, SumTree
from distrl.telemetry.catalog import ACTOR_PHASES
from distrl.telemetry.stopwatch import Stopwatch

NEVER_LEARNS = ("algorithm=ddpg", "ddpg.warmup_steps=1e9", "network.hidden=[4]")
CPU = torch.device("cpu")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("env", ENVS)
def test_drawn_steps_are_those_of_the_episodes_across_actors_fragments_and_overwriting(env, seed):
    rng = np.random.default_rng([seed, ENVS.index(env), 4])
    views, length, n_step = random_views(rng), rng.choice([1, 2, 5]), rng.choice([1, 2, 5])
    arguments = {
        "layout": seed,
        "longest": int(rng.choice([1, 4, 12])),
        "camera": [2, 3, 4],
        "continuous": True,
    }
    LIVES.clear()
    model, first = model_and_collector(
        *(f"env=random_envs:{env}", f"env_args={json.dumps(arguments)}", f"views={json.dumps(views)}"),
        *(*NEVER_LEARNS, f"ddpg={{rollout_length: {length}, n_step: {n_step}, replay_size: 150}}"),
        *("connectors=[preprocess, random_envs:RunningSum]", "network.encoder=toy_networks:Listener"),
        *(
            "envs_per_actor=2",
            "normalize_observations=true",
            "gamma=0.9",
            f"ddpg.prioritized={seed % 2 == 0}",
        ),
        "rewards.bonus={gamma: 0.5}",
    )
    second = Rollout(model._config, model.spaces, 100, Stopwatch(*ACTOR_PHASES))
    second.load(model.parameters)
    arrived = set()
    for source in rng.integers(2, size=rng.choice([40, 200]) // length).tolist():
        fragment = (first, second)[source].collect()
        arrived.update(fragment["reward"][fragment["valid"]].tolist())
        model.update(replace(fragment, source=source))

    # Rewards are random numbers, and so are actions, so either names its step.
    lives = [life for own in LIVES.values() for life in own]
    steps = {
        np.float32(action).round(4).tobytes(): (life, t)
        for life in lives
        for t, action in enumerate(life.actions)
    }
    sampler, sample = model._learning._sampler, Wanderer(**arguments)
    drawn = sampler.transitions(sampler.draw(range(2), 30).flatten())
    inputs, next_inputs = (
        {n: x.numpy() for n, x in side.items()} for side in (drawn.inputs, drawn.next_inputs)
    )
    assert inputs.keys() >= views.keys()
    read, learned = {}, model._learning.state()
    for row, action in enumerate(drawn.action.numpy()):
        life, t = steps[action.round(4).tobytes()]
        if id(life) not in read:
            read[id(life)] = naive_columns(life, sample, model.parameters.statistics)
        columns = read[id(life)]
        taken = sum(float(np.float32(reward)) in arrived for reward in life.rewards[t : t + n_step])
        assert_sees(inputs, row, views, columns, t)
        assert_sees(next_inputs, row, views, columns, t + taken)
        for signal, (name, gamma) in enumerate([("reward", 0.9), ("reward/bonus", 0.5)]):
            rewards = in_units(rewards_of(life)[name], name, learned)
            expected = sum(gamma**k * rewards[t + k] for k in range(taken))
            is_end = life.is_terminated and t + taken == len(life.actions)
            assert drawn.reward[row, signal].item() == pytest.approx(expected, abs=1e-5)
            assert drawn.discount[row, signal].item() == pytest.approx(0 if is_end else gamma**taken)


def filled(*keys, fragments=5):
    model, rollout = model_and_collector("env=Pendulum-v1", *NEVER_LEARNS, "envs_per_actor=2", *keys)
    for _ in range(fragments):
        model.update(rollout.collect())
    return model


def test_an_observation_is_stored_once_however_many_views_show_it():
    buffer = filled("views.obs=-3:0", "env_args.max_episode_steps=30")._learning._buffer
    assert [tuple(one.shape[1:]) for one in buffer.observations.values()] == [(3,)]
    assert buffer.head == 2 * (80 + 3)  # each of three episodes has one more observation than steps
    assert len(np.unique(buffer.observations["obs"][: buffer.head], axis=0)) == buffer.head


def test_every_step_is_drawn_equally_often():
    counts = Counter(filled()._learning._sampler.draw(range(1600), 100).flatten().tolist())
    assert len(counts) == 160
    np.testing.assert_allclose(list(counts.values()), 1000, rtol=0.15)


@pytest.mark.parametrize("prioritized", [False, True])
def test_n_step_returns_are_drawn_evenly_from_the_newer_half_of_the_run(prioritized):
    sampler = filled("ddpg.n_step=3", f"ddpg.prioritized={prioritized}")._learning._sampler
    sampler.update_priorities(
        torch.arange(10), torch.ones(10)
    )  # as if they were drawn before the last fragment
    counts = Counter(sampler.draw(range(790), 100).flatten().tolist())
    assert sorted(counts) == list(range(81, 160))
    np.testing.assert_allclose(list(counts.values()), 1000, rtol=0.15)


@pytest.mark.parametrize(("recency", "n_step"), [(1, 1), (1, 3), (2.5, 1)])
def test_recent_steps_are_preferred_and_old_ones_are_still_drawn(recency, n_step):
    sampler = filled(f"ddpg.n_step={n_step}", f"ddpg.recency={recency}")._learning._sampler
    rows = sampler.draw(range(1000), 100).flatten().numpy()
    for share in (0.25, 0.5, 0.75):
        assert (rows < 160 * share).mean() == pytest.approx(share ** (1 + recency), rel=0.1)


def test_too_little_recency_leaves_old_steps_out_of_sums_of_rewards():
    sampler = filled("ddpg.n_step=3", "ddpg.recency=0.01")._learning._sampler
    assert sampler.draw(range(100), 100).min() == sampler._buffer.head // 2


def test_importance_weights_undo_the_priorities():
    keys = ("ddpg.prioritized=true", "ddpg.priority_exponent=0.5")
    sampler = filled(*keys)._learning._sampler
    steps = sampler.draw(range(1), 10_000).unique()
    sampler.update_priorities(steps, torch.where(steps % 2 == 1, 9.0, 1.0))
    rows = sampler.draw(range(1), 100_000)
    assert np.mean(rows.numpy() % 2) == pytest.approx(0.75, abs=0.01)
    assert np.average(rows.numpy() % 2, weights=sampler.importance(rows, 1)) == pytest.approx(0.5, abs=0.01)


def test_a_batch_is_the_same_however_many_are_drawn_at_once():
    sampler = filled("env_args.max_episode_steps=1")._learning._sampler  # half of the rows are no steps
    together = sampler.draw(range(3, 9), 500)
    torch.testing.assert_close(together, torch.cat([sampler.draw(range(n, n + 1), 500) for n in range(3, 9)]))
    assert (sampler._buffer.read("kind", together.flatten()) == STEP).all()


@pytest.mark.parametrize("prioritized", [False, True])
def test_nothing_is_drawn_until_a_step_has_the_future_that_a_view_shows(prioritized):
    keys = ("views.later={column: obs, shift: 31}", "network.encoder=toy_networks:Listener")
    early, later = (filled(*keys, f"ddpg.prioritized={prioritized}", fragments=n)._learning for n in (1, 2))
    assert early._sampler.draw(range(2), 64) is None
    assert later._sampler.draw(range(2), 64).unique().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("later_fragments", [0, 2])
def test_a_restored_replay_gives_the_same_steps_even_if_its_blocks_are_newer(later_fragments, monkeypatch):
    monkeypatch.setattr("distrl.replay.blocks.BLOCK_BYTES", 1000)
    keys = ("env=Pendulum-v1", *NEVER_LEARNS, "envs_per_actor=2", "ddpg={prioritized: true, n_step: 3}")
    model, rollout = model_and_collector(*keys, "views.obs=-2:0", "env_args.max_episode_steps=20")
    blocks = {}

    def advance(fragments):
        for _ in range(fragments):
            model.update(rollout.collect())
            blocks.update({number: model.replay_store.block(number) for number in model.replay_store.unsaved})
            model.replay_store.unsaved.clear()

    def draw(learning):
        learning._restore_priorities()
        drawn = learning._sampler.transitions(learning._sampler.draw(range(1), 500)[0])
        return [one.numpy() for one in (drawn.inputs["obs"], *drawn[1:4], drawn.next_inputs["obs"])]

    advance(4)
    checkpoint, expected = model.snapshot(), draw(model._learning)
    advance(later_fragments)
    restored = TrainState(
        model._config,
        model.spaces,
        Hardware("cpu", "eager"),
        checkpoint,
        lambda some, _: map(blocks.get, some),
    )
    assert len(blocks) > 3
    np.testing.assert_equal(draw(restored._learning), expected)


@pytest.mark.parametrize(
    ("size", "lost", "held"),
    [
        (140, [], range(22, 162)),
        (5000, [], range(12, 162)),
        (150, [0, 1], range(40, 162)),
        (150, [3], [*range(12, 60), *range(80, 162)]),
    ],
)
def test_a_replay_comes_back_at_another_size_or_with_blocks_missing(size, lost, held, monkeypatch):
    """Of 162 rows the last 150 were held, in blocks of 20. A row's step leads two rows on."""
    monkeypatch.setattr(
        "distrl.replay.blocks.BLOCK_BYTES", 20 * filled(fragments=0)._learning._buffer.row_bytes
    )
    model = filled("ddpg.prioritized=true", "ddpg.replay_size=150")
    model._learning._sampler.set_priorities(torch.arange(12, 162), torch.arange(12, 162).double())
    restored = TrainState(
        filled("ddpg.prioritized=true", f"ddpg.replay_size={size}", fragments=0)._config,
        *(model.spaces, Hardware("cpu", "eager"), model.snapshot()),
        lambda numbers, _: [model.replay_store.block(number) for number in numbers if number not in lost],
    )._learning
    restored._restore_priorities()
    drawn = restored._sampler.draw(range(1), 20_000).unique()
    assert (restored._buffer.size, drawn.tolist()) == (len(held), [row for row in held if row + 2 in held])
    np.testing.assert_array_equal(restored._sampler.priorities(drawn), drawn)


@pytest.mark.parametrize("slots", [1, 2, 7, 64, 100])
def test_slots_are_drawn_in_proportion_to_their_latest_priorities(slots, monkeypatch):
    monkeypatch.setattr("distrl.replay.sampler._MAX_ROOTS", 4)  # for up to two levels below them
    rng, tree, expected = (
        np.random.default_rng(slots),
        SumTree(slots, torch.device("cpu")),
        np.zeros(slots),
    )
    for _ in range(20):
        changed = rng.permutation(slots)[: rng.integers(1, slots + 1)]
        expected[changed] = rng.exponential(size=len(changed)) * ((changed == 0) | (changed % 3 > 0))
        tree.set(torch.tensor(changed), torch.tensor(expected[changed]))
    shares = np.bincount(tree.draw(torch.tensor(rng.random(200_000))), minlength=slots) / 200_000
    np.testing.assert_allclose(shares, expected / expected.sum(), atol=0.004)
    assert not shares[expected == 0].any()


def test_a_large_tree_finds_the_slots_that_a_running_sum_does():
    rng, tree, expected = np.random.default_rng(0), SumTree(100_000, torch.device("cpu")), np.zeros(100_000)
    tree.set(torch.arange(100_000), torch.full((100_000,), 9.0, dtype=torch.float64))
    slots, priorities = rng.integers(100_000, size=300_000), rng.exponential(size=300_000)
    tree.set(torch.tensor(slots), torch.tensor(priorities))
    np.maximum.at(expected, slots, priorities)
    expected[expected == 0] = 9
    uniform = rng.random(1000)
    found = expected.cumsum().searchsorted(uniform * expected.sum())
    np.testing.assert_array_equal(tree.draw(torch.tensor(uniform)), found)


def test_the_numbers_are_splitmix64s():
    """The generator's published first outputs for the seed 1234567. Its last step changes only low bits."""
    random = CounterRandom((0,), CPU)
    random._start = 1234567
    expected = np.array([6457827717110365317, 3203168211198807973, 9817491932198370423]) / 2**64
    np.testing.assert_allclose(random.uniform(range(1, 4), 1)[:, 0], expected, atol=2**-30, rtol=0)


def test_normal_numbers_have_a_gaussians_moments_and_follow_no_neighbour():
    first, second = (CounterRandom((7, n), CPU).normal(range(1000), 500).double().numpy() for n in (0, 1))
    np.testing.assert_allclose([np.mean(first**power) for power in (1, 2, 3, 4)], [0, 1, 0, 3], atol=0.04)
    for one, other in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs(np.mean(one * other)) < 0.006
