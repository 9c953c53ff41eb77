"""How many threads a learner takes beside its actors."""

import pytest
from builders import resolve

from distrl.learner.hardware import default_threads

GRID = "env=minatar.gym:BaseEnv env_args.game=breakout"


@pytest.mark.parametrize(
    ("keys", "device", "threads"),
    [
        ("env=CartPole-v1", "cpu", 1),
        ("env=CartPole-v1 algorithm=dqn", "cpu", 2),
        ("env=CartPole-v1 algorithm=dqn", "cuda:0", 1),
        (GRID, "cpu", 2),
        (f"{GRID} algorithm=dqn", "cpu", 1),
    ],
)
def test_a_learner_takes_an_actors_core_only_for_large_or_many_steps(keys, device, threads):
    if GRID in keys:
        pytest.importorskip("minatar")
    assert default_threads(resolve(*keys.split())[0], device, cores=2, local_actors=1) == threads
