"""Sequences from real fragments, against torch's own LSTM run over each whole episode."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import model_and_collector
from gymnasium import spaces
from naive_reading import ENVS
from random_envs import LIVES, Wanderer

from distrl.actor.rollout import Rollout
from distrl.core.interfaces import Hardware
from distrl.core.model_inputs import BEGINS_WINDOW, POSITION
from distrl.core.rank_batches import AFTER_GAP
from distrl.learner.state import TrainState
from distrl.replay.buffer import STEP
from distrl.telemetry.catalog import ACTOR_PHASES
from distrl.telemetry.stopwatch import Stopwatch

SIZE = 3
NEVER_LEARNS = (
    *("algorithm=td3", "ddpg.warmup_steps=1e9", "network.hidden=[4]", f"network.memory={SIZE}"),
    *("normalize_observations=false", "envs_per_actor=2"),
)


def naive_features(life, space, memory):
    """[time, feature] for each observation of an episode, the last included."""
    obs = torch.tensor(np.array([spaces.flatten(space, one) for one in life.observations])).float()
    last_actions = torch.tensor(np.array([np.zeros(2), *life.actions])).float()
    weights = {
        "weight_ih_l0": memory.input.weight,
        "bias_ih_l0": memory.input.bias,
        "weight_hh_l0": memory.recurrent.weight,
        "bias_hh_l0": torch.zeros(4 * SIZE),
    }
    lstm = torch.nn.LSTM(obs.shape[1] + 2, SIZE)
    lstm.load_state_dict(weights)
    return torch.cat([obs, lstm(torch.cat([obs, last_actions], 1))[0]], 1)


def key_of(action):
    """Actions are random numbers, so each names its step."""
    return np.float32(action).round(4).tobytes()


@pytest.mark.parametrize("seed", range(10))
@torch.no_grad()
def test_rows_get_the_memory_of_their_episode_across_actors_gaps_and_overwriting(seed):
    rng = np.random.default_rng(seed)
    rollout, n_step, length, burn_in = (
        int(rng.choice(one)) for one in ([2, 5], [1, 3], [1, 4, 7], [0, 2, 5])
    )
    arguments = {"layout": seed, "longest": int(rng.choice([2, 9, 40])), "continuous": True}
    settings = {"rollout_length": rollout, "n_step": n_step, "sequence_length": length, "burn_in": burn_in}
    settings |= {"replay_size": 160, "prioritized": seed % 2 == 0}
    LIVES.clear()
    model, first = model_and_collector(
        *(f"env=random_envs:{ENVS[seed % len(ENVS)]}", f"env_args={json.dumps(arguments)}"),
        *(*NEVER_LEARNS, f"ddpg={json.dumps(settings)}"),
    )
    second = Rollout(model._config, model.spaces, 100, Stopwatch(*ACTOR_PHASES))
    second.load(model.parameters)
    for source in rng.integers(2, size=150 // rollout).tolist():
        fragment = (first, second)[source].collect()
        if rng.random() < 0.1:  # it is lost
            fragment = (first, second)[source].collect()
            fragment = replace(fragment, arrays=fragment.arrays | {AFTER_GAP: np.array(True)})
        model.update(replace(fragment, source=source))

    buffer, sampler, critics = (
        model._learning._buffer,
        model._learning._sampler,
        model._learning._update.critics,
    )
    lives, space = [life for own in LIVES.values() for life in own], Wanderer(**arguments).observation_space
    steps = {key_of(action): (life, t) for life in lives for t, action in enumerate(life.actions)}
    rows = np.arange(buffer.tail, buffer.head)
    held = set(map(key_of, buffer.get("action", rows[buffer.get("kind", rows) == STEP])))
    expected = {id(life): naive_features(life, space, critics.memory) for life in lives}

    def held_in_a_row(actions):
        return next((count for count, one in enumerate(actions) if key_of(one) not in held), len(actions))

    for update in range(4):
        drawn = sampler.transitions(sampler.draw(range(update, update + 1), 30))
        found = [steps[key_of(action)] for action in drawn.action.numpy()]
        features, next_features = critics.features(drawn.inputs), critics.features(drawn.next_inputs)
        assert drawn.inputs[BEGINS_WINDOW].nonzero()[:, 0].tolist() == list(range(0, 30, length))
        for row, (life, t) in enumerate(found):
            later = t + held_in_a_row(life.actions[t : t + n_step])
            np.testing.assert_allclose(features[row], expected[id(life)][t], atol=1e-5)
            np.testing.assert_allclose(next_features[row], expected[id(life)][later], atol=1e-5)
            assert (drawn.discount[row] == 0) == (life.is_terminated and later == len(life.actions))

            window = found[row - row % length :][:length]
            times = sorted({time for _, time in window})
            assert all(other is life for other, _ in window)
            assert times == list(range(times[0], times[-1] + 1))
            # Unless it begins the episode, a sequence needs the state that one more step left.
            past = held_in_a_row(life.actions[: times[0]][::-1])
            warmed = min(burn_in, past if past == times[0] else past - 1)
            assert drawn.inputs[POSITION][row] == warmed + t - times[0]


def filled(*keys, fragments=2):
    """Two environments, whose episodes have 11 steps."""
    model, rollout = model_and_collector(
        "env=Pendulum-v1", "env_args.max_episode_steps=11", *NEVER_LEARNS, "ddpg.sequence_length=4", *keys
    )
    for _ in range(fragments):
        model.update(rollout.collect())
    return model


@pytest.mark.parametrize("size", [8, 7])
@pytest.mark.parametrize(("n_step", "steps"), [(1, 64), (2, 30)])
def test_steps_at_an_episodes_borders_are_trained_as_often_as_the_others(n_step, steps, size):
    rows = filled(f"ddpg.n_step={n_step}")._learning._sampler.draw(range(8000), size)
    counts = rows.unique(return_counts=True)[1]
    assert len(counts) == steps
    np.testing.assert_allclose(counts, 8000 * size / steps, rtol=0.2)


def test_windows_follow_the_priorities_and_importance_weights_undo_that():
    sampler = filled("ddpg.prioritized=true", "ddpg.priority_exponent=1")._learning._sampler
    steps = sampler.draw(range(1), 4000).unique()
    is_urgent = steps % 7 == 0
    sampler.update_priorities(steps, torch.where(is_urgent, 10.0, 1.0))
    rows = sampler.draw(range(1), 200_000)
    counts, weighted = (rows[0].bincount(by)[steps] for by in (None, sampler.importance(rows, 1)[0]))
    assert counts[is_urgent].float().mean() > 1.4 * counts[~is_urgent].float().mean()
    np.testing.assert_allclose(weighted, weighted.mean(), rtol=0.2)


def test_a_batch_is_the_same_however_many_are_drawn_at_once():
    sampler = filled()._learning._sampler
    together = sampler.transitions(sampler.draw(range(3, 6), 10))
    singles = [sampler.transitions(sampler.draw(range(n, n + 1), 10)) for n in range(3, 6)]
    for side in ("inputs", "next_inputs"):
        for name, column in getattr(together, side).items():
            torch.testing.assert_close(column, torch.cat([getattr(one, side)[name] for one in singles]))


@torch.no_grad()
def test_sequences_stop_at_a_block_that_was_lost(monkeypatch):
    row_bytes = filled(fragments=0)._learning._buffer.row_bytes
    monkeypatch.setattr("distrl.replay.blocks.BLOCK_BYTES", 10 * row_bytes)
    model = filled("ddpg.n_step=2", "env_args.max_episode_steps=200", fragments=4)
    restored = TrainState(
        *(model._config, model.spaces, Hardware("cpu", "eager"), model.snapshot()),
        lambda numbers, _: [model.replay_store.block(number) for number in numbers if number != 9],
    )._learning
    rows = restored._sampler.draw(range(1), 2000)
    # A step needs the row before it, and the two after it. Each is two rows away.
    assert rows.unique().tolist() == [*range(65, 86), *range(102, 128)]
    outputs = restored._update.critics.features(restored._sampler.transitions(rows).inputs)[:, -SIZE:]
    torch.testing.assert_close(outputs, restored._buffer.read("raw/memory", rows[0])[:, :SIZE])


def test_burn_in_repairs_a_stale_state():
    errors = []
    for burn_in in (0, 30):
        learning = filled(f"ddpg.burn_in={burn_in}", "env_args.max_episode_steps=200", fragments=4)._learning
        rows = learning._sampler.draw(range(1), 400)
        true = learning._buffer.read("raw/memory", rows[0])[:, :SIZE]
        learning._buffer.tensors["raw/memory"][: learning._buffer.head] = 1
        outputs = learning._update.critics.features(learning._sampler.transitions(rows).inputs)[:, -SIZE:]
        errors.append((outputs - true).abs().mean().item())
    assert errors[1] < errors[0] / 10
