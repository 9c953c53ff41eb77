"""Recordings made the way a run makes them, without its processes."""

from contextlib import closing
from pathlib import Path

import numpy as np
from builders import model_and_collector

from distrl.agent.recorder import origin_of
from distrl.datasets.recording import RecordingWriter
from distrl.evaluation.episodes import evaluate


def record_training(*keys, fragments=3):
    """What an actor with an untrained policy records, in the file `logs`."""
    model, rollout = model_and_collector(*keys, "record=true", mode="eager")
    origin = origin_of(model.policy_snapshot().config)
    with closing(RecordingWriter(Path("logs"), rollout.recorder.spec, origin)) as file:
        for _ in range(fragments):
            rollout.collect()
            for chunk in rollout.recorder.chunks():
                file.append(chunk)


def record_evaluation(*keys, episodes=3, seed=5):
    """What `distrl eval --stochastic` records, in the file `logs`. Returns the policy's checkpoint."""
    checkpoint = model_and_collector(*keys, mode="eager")[0].policy_snapshot()
    evaluate(checkpoint, episodes, seed, True, None, record=Path("logs"))
    return checkpoint


def row(value, index):
    if isinstance(value, dict):
        return {key: row(one, index) for key, one in value.items()}
    return tuple(row(one, index) for one in value) if isinstance(value, tuple) else value[index]


def assert_alike(found, expected, tolerance=1e-6):
    """They are nested alike, and their leaves have the same shapes and values."""
    if isinstance(expected, dict | tuple):
        assert type(found) is type(expected) and len(found) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_alike(found[key], expected[key], tolerance)
    else:
        assert np.shape(found) == np.shape(expected)
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)
