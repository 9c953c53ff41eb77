import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from untidy_envs import Drawing

import distrl
from distrl.agent.policy import load_checkpoint
from distrl.envs.seeding import seeded


def first_observation(seed):
    with seeded(seed):
        return Drawing(torch=True).reset()[0]


def test_every_generator_that_has_no_seed_of_its_own_follows_the_runs():
    first, again, other = map(first_observation, (1, 1, 2))
    assert first.tolist() == again.tolist()
    assert (first != other).tolist() == [True] * 8 + [False] * 2
    assert first[8] == np.float32(np.random.default_rng(42).random())


def test_the_callers_generators_are_as_before_afterwards():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before, functions = states(), (random.seed, random.Random.seed, np.random.bit_generator.randbits)
    first_observation(1)
    assert states() == before
    assert (random.seed, random.Random.seed, np.random.bit_generator.randbits) == functions


@pytest.mark.slow
def test_torch_is_seeded_when_an_environment_is_the_first_to_import_it(commands):
    code = "from distrl.envs.seeding import seeded\nwith seeded(5): import torch; print(torch.initial_seed())"
    assert commands.python("-c", code).ends_with(0).out == "5\n"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")
def test_a_run_and_its_evaluation_repeat_whatever_the_environment_draws_from(commands, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)

    def outcome(run_dir, workers):
        keys = {"steps": 1, "deterministic": True, "env_workers": workers, "ppo": {"batch_size": 64}}
        distrl.train(env="untidy_envs:Drawing", run_dir=Path(f"{run_dir}{workers}"), **keys)
        return load_checkpoint(f"{run_dir}{workers}", "latest").statistics

    for workers in (0, 1):
        np.testing.assert_equal(outcome("a", workers), outcome("b", workers))
    first, again = (json.loads(commands.run("eval", "a0", "--json").out) for _ in range(2))
    assert first == again
