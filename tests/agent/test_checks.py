import pytest

from distrl.agent.resolution import Request
from distrl.config.sources import from_command_line
from distrl.core.errors import InputError
from distrl.learner.resuming import preview_start

EVENTS = "env=untidy_envs:Events"


def started(*arguments):
    return preview_start(Request(from_command_line(arguments))).config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((EVENTS, "rewards.ilegal=-5"), "rewards.ilegal names nothing.* Did you mean 'illegal'"),
        ((EVENTS, "rewards.x.info=always.their"), "rewards.x names nothing.* Did you mean 'always.there'"),
        ((EVENTS, "rewards.hit_lfet=1"), "rewards.hit_lfet names nothing"),
        (("env=Pendulum-v1", "algorithm=sac", "rewards.rnd=1"), "no connector makes it"),
        *(
            (("env=CartPole-v1", f"rewards.{word}=-5"), "names nothing")
            for word in ("human", "gravity", "rgb_array")
        ),
        (("env=untidy_envs:Pair", "rewards.bonus=1"), "rewards.bonus names nothing"),
        (("env=envpool:Pendulum-v1", "rewards.elapsed_stp=1"), "Did you mean 'elapsed_step'"),
    ],
)
def test_a_signal_that_names_nothing_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        started(*arguments)


@pytest.mark.parametrize("key", ["illegal", "hit_right", "goal1", "totals.laps", "always.there"])
def test_a_signal_that_is_rare_or_whose_name_is_computed_trains(key):
    assert started(EVENTS, f"rewards.x.info={key}").rewards["x"].info == key
