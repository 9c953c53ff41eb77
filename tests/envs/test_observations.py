from contextlib import closing

import numpy as np
import pytest
from builders import rollout_of, through
from gymnasium import spaces

from distrl.core.errors import InputError
from distrl.envs.results import StepError

SPACE = spaces.Dict(
    arm=spaces.Box(-1, 1, (2,)), gear=spaces.Discrete(3), eye=spaces.Box(0, 255, (1, 2), np.uint8)
)
GOOD = {"arm": [0.0, 0.0], "gear": 1, "eye": [[0, 255.0]]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"arm": [0.0, np.nan]}, r"observation\['arm'\] holds NaN at index 1"),
        ({"arm": [0.0]}, r"observation\['arm'\] has the shape \(1,\)"),
        ({"gear": -1}, r"observation\['gear'\] holds -1"),
        ({"gear": None}, r"observation\['gear'\] is missing"),
        ({"eye": [[0.5, 1]]}, r"observation\['eye'\] holds 0.5, but its space is of whole numbers"),
        ({"eye": [[0, 256]]}, r"observation\['eye'\] holds 256"),
    ],
)
def test_a_wrong_part_is_named(changes, message):
    assert through([], SPACE, [GOOD])["obs/eye"].dtype == np.uint8
    with pytest.raises(StepError, match=message):
        through([], SPACE, [{key: value for key, value in (GOOD | changes).items() if value is not None}])


CLOCK = "env=untidy_envs:Clock"


def collect(*arguments, steps):
    keys = ("actors=1", "envs_per_actor=8", "env_workers=0", f"ppo.rollout_length={steps}", "ppo.epochs=1")
    with closing(rollout_of(*keys, *arguments)) as rollout:
        rollout.collect()


@pytest.mark.parametrize(
    "arguments",
    [
        [CLOCK, "env_args.base=1700000000.0"],
        [CLOCK, f"env_args.base={10**15}", "env_args.spread=1"],
        [CLOCK, "env_args.base=1e6", "env_args.spread=0.01", "env_args.length=20"],
        [CLOCK, "env_workers=1"],
        ["env=untidy_envs:Clocks"],
        *([f"env=untidy_envs:Clock{mode}-v0"] for mode in ("NextStep", "SameStep", "Disabled")),
    ],
    ids=" ".join,
)
def test_variation_that_float32_loses_stops_training_with_the_key_and_the_remedy(arguments):
    with pytest.raises(
        InputError, match=r"observation\['time'\] stays near 1,.* index 1.*Subtract the offset"
    ):
        collect(*arguments, steps=528)


@pytest.mark.parametrize(
    "arguments",
    [
        "{base: 0.75, spread: 1e-9}",  # a body at rest
        "{spread: 5e-7}",  # a constant with rounding noise
        "{spread: 1000}",
        "{spread: 1, jump: 1e6, length: 600}",
        "{spread: 0, drift: 0.01}",
    ],
)
def test_noise_and_values_that_come_to_vary_widely_are_trained_on(arguments):
    collect(CLOCK, f"env_args={arguments}", steps=528)


@pytest.mark.slow
def test_no_actor_is_started_in_place_of_one_that_found_digits_lost(commands):
    keys = ("actors=1", "envs_per_actor=8", "ppo.rollout_length=64", "ppo.epochs=1", "compile=eager")
    run = commands.start("train", CLOCK, *keys, "steps=5000")
    assert run.wait() == 1
    assert "Subtract the offset" in run.err and "Starting another" not in run.err
