"""Evaluation on a batched simulator, alone and between two fragments of training."""

from contextlib import closing
from pathlib import Path

import batched_envs
import numpy as np
import pytest
import torch
from batched_envs import LIMIT, built, true_lengths
from builders import model_and_collector
from gymnasium.vector import AutoresetMode

from distrl.actor.buffer import RolloutBuffer
from distrl.agent.policy import Policy
from distrl.core.errors import InputError
from distrl.core.fragment import FLAG, FragmentSpec
from distrl.core.specs import ArraySpec
from distrl.datasets.chunks import join_pieces
from distrl.datasets.opening import open_dataset
from distrl.evaluation.environments import on_environment
from distrl.evaluation.episodes import evaluate, evaluate_in_training
from distrl.transport.messages import EvalRequest


def untrained(keys):
    model, rollout = model_and_collector(*keys.split())
    rollout.close()
    return model.policy_snapshot()


def returns_of(lengths):
    return lengths * (lengths + 1) / 2


@pytest.mark.parametrize("name", ["Tensors", "Rsl", "isaac", "Mjlab"])
def test_each_environment_plays_its_first_episode_in_as_many_rounds_as_it_takes(name):
    checkpoint, before = untrained(f"env=batched_envs:{name} envs_per_actor=4"), len(built)
    result, lengths = evaluate(checkpoint, 10, 0, False, None), np.resize(true_lengths(4), 10)
    assert (result.mean_return, result.mean_length) == (returns_of(lengths).mean(), lengths.mean())
    assert (result.episodes, result.capped_episodes, result.max_steps) == (10, 0, LIMIT)
    assert len(built) == before + 1 and not batched_envs.open_instances()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_scores_as_its_single_environments_do_with_views_too(mode):
    views = "views.before={column: obs, shift: -1}", "views.reward={shift: -1}", "views.action={shift: -1}"
    keys = f"env_args.mode={mode.value}", "envs_per_actor=3", *views
    model, rollout = model_and_collector("env=batched_envs:synchronous", *keys)
    rollout.close()
    checkpoint = model.policy_snapshot()
    batched = evaluate(checkpoint, 7, 5, False, None)
    checkpoint.config.env_args.clear()
    with on_environment(checkpoint, "CartPole-v1") as single:
        alone = evaluate(single, 7, 5, False, None)
    assert (batched.mean_return, batched.std_return) == (alone.mean_return, alone.std_return)
    assert alone.std_return > 0


def test_a_policy_from_single_environments_can_be_evaluated_on_a_vector():
    checkpoint = untrained("env=gymnasium:make env_args.id=Pendulum-v1 envs_per_actor=2 env_workers=0")
    with on_environment(checkpoint, "batched_envs:synchronous") as batched:
        found = evaluate(batched, 2, 0, False, 5).mean_return
    assert found == pytest.approx(evaluate(checkpoint, 2, 0, False, 5).mean_return)


def test_a_single_environment_in_place_of_the_trained_one_is_built_once(monkeypatch):
    checkpoint, made = untrained("env=batched_envs:Serial envs_per_actor=1 env_workers=0"), []
    monkeypatch.setattr(batched_envs.Serial, "__init__", lambda env, **_: made.append(env))
    with on_environment(checkpoint, "batched_envs:serial") as other:
        assert evaluate(other, 2, 0, False, None).mean_return == len(made) == 1


def test_a_recording_holds_the_counted_episodes_alone():
    checkpoint, path = untrained("env=batched_envs:fixed"), Path("played.episodes")
    result, lengths = (
        evaluate(checkpoint, 7, 0, True, 5, record=path),
        np.resize(true_lengths(5), 7).clip(max=5),
    )
    episodes = open_dataset(str(path), {}, False, lambda _: None)
    assert sorted(episodes.lengths) == sorted(lengths) and result.capped_episodes == 4
    assert episodes.reward.sum() == returns_of(lengths).sum() and np.isfinite(episodes.log_prob).all()
    np.testing.assert_array_equal(episodes.obs["obs"][:, 0] + 1, episodes.reward)
    np.testing.assert_array_equal(episodes.is_cut, episodes.lengths == 5)


@pytest.mark.parametrize("env", ["batched_envs:Rsl", "batched_envs:Hinted"])
def test_a_recording_holds_the_critics_keys_too(env):
    checkpoint = untrained(f"env={env} envs_per_actor=2 critic_keys=second")
    played = [evaluate(checkpoint, 2, 0, True, None, record=path) for path in (None, Path("played.episodes"))]
    episodes = open_dataset("played.episodes", {}, False, lambda _: None)
    assert played[0] == played[1] and episodes.obs.keys() == {"obs/policy", "obs/second"}


def test_a_video_shows_the_first_environment():
    av = pytest.importorskip("av")
    evaluate(untrained("env=batched_envs:Tensors envs_per_actor=2"), 2, 0, False, None, video=Path("a.mp4"))
    with av.open("a.mp4") as video:
        shades = [frame.to_ndarray(format="rgb24").mean() for frame in video.decode(video=0)]
    np.testing.assert_allclose(shades, 40 * np.arange(LIMIT), atol=4)
    with pytest.raises(InputError, match="take the argument render_mode"):
        evaluate(untrained("env=batched_envs:fixed"), 2, 0, False, None, video=Path("b.mp4"))


def interrupted(*keys):
    """Returns the fragments before and after an evaluation, and the rollout, which is closed."""
    model, rollout = model_and_collector("env_args.falls=false", "envs_per_actor=3", *keys)
    with closing(rollout):
        before, checkpoint = rollout.collect(), model.policy_snapshot()
        request = EvalRequest(model.parameters, 0, 2, 100)
        assert evaluate_in_training(checkpoint.config, checkpoint.spaces, request).mean_return == returns_of(
            LIMIT
        )
        return before, rollout.collect(), rollout.collect(), rollout


@pytest.mark.parametrize("name", ["Tensors", "Rsl"])
def test_an_evaluation_borrows_the_training_instance_whose_episodes_then_start_again(name):
    keys = f"env=batched_envs:{name}", "ppo.rollout_length=8", "spread_episodes=false"
    _, after, later, _ = interrupted(*keys)
    assert np.flatnonzero(~after["valid"].any(1)).tolist() == [0] and later["valid"].all()
    returns = np.concatenate([after["episode_return"], later["episode_return"]])
    assert (
        len(returns) == 6 and set(returns) == {returns_of(LIMIT)} and set(later["episode_length"]) == {LIMIT}
    )


def test_a_restart_within_the_rows_that_a_view_reads_ahead_splits_the_sums_there():
    flags = dict.fromkeys(("terminated", "truncated", "valid"), FLAG)
    number = ArraySpec((), "float32")
    buffer = RolloutBuffer(
        FragmentSpec(4, 1, {"obs": number}, flags | {"reward": number}, ahead={"reward": 2})
    )
    steps, sums = iter(range(10)), []
    for _ in range(2):
        for row in buffer.begin([{"obs": np.zeros(1)}], np.empty):
            step = next(steps)
            outcome = {"reward": step, "terminated": step in (2, 7), "truncated": False, "valid": step != 5}
            buffer.write(row, slice(None), outcome)
            if step == 5:
                buffer.note_restart(row)
        sums += buffer.cut()["episode_return"].tolist()
    assert sums == [0 + 1 + 2, 6 + 7]


def test_after_an_evaluation_episodes_are_spread_again_from_a_new_seed():
    _, after, _, _ = interrupted("env=batched_envs:Tensors", "ppo.rollout_length=7")
    assert after["episode_length"].tolist() == [0] * 3
    *_, trained, evaluated, restarted = built[-1].seeds
    assert (trained, evaluated) == (7, 0) and restarted not in (None, 0, 7)


def test_a_recorder_does_not_join_an_interrupted_episode_to_the_next():
    *_, rollout = interrupted("env=batched_envs:Tensors", "ppo.rollout_length=4", "record=true")
    (chunk,) = rollout.recorder.chunks()
    _, lengths, last = join_pieces(chunk["id"], chunk["start"], chunk["length"], chunk["is_open"])
    found = sorted(zip(lengths.tolist(), chunk["is_open"][last].tolist(), strict=True))
    assert found == [(1, True)] * 3 + [(4, True)] * 3 + [(LIMIT, False)] * 3


def test_a_loaded_policy_takes_one_row_of_tensors():
    policy = Policy(untrained("env=batched_envs:Rsl envs_per_actor=2"), False, None)
    row = {"policy": torch.tensor([1.0, 2, 3], requires_grad=True), "second": torch.ones(2)}
    assert policy.act(row) == policy.act({"policy": [1, 2, 3], "second": [1, 1]}) != 0
