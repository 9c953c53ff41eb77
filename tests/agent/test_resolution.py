import re

import pytest
from builders import resolve

from distrl.agent.resolution import Request
from distrl.config.comparison import _describe_change
from distrl.config.sources import from_command_line
from distrl.core.errors import InputError


def resume(before, now):
    request = Request(from_command_line(["env=Pendulum-v1", *now]))
    return request.resumed(*resolve("env=Pendulum-v1", *before))


def test_the_default_batch_does_not_depend_on_the_number_of_actors():
    configs = [resolve("env=Pendulum-v1", f"actors={actors}")[0] for actors in (1, 2, 8)]
    assert [(config.envs_per_actor, config.ppo.batch_size) for config in configs] == [
        (16, 2048),
        (8, 2048),
        (2, 2048),
    ]


def test_a_run_resumed_with_more_actors_keeps_its_batch():
    config = resume(["actors=1", "envs_per_actor=12"], ["actors=4", "steps=5e6", "device=cpu"])
    assert (config.ppo.batch_size, config.envs_per_actor, config.steps) == (12 * 128, 3, 5_000_000)


@pytest.mark.parametrize(
    ("before", "now", "message"),
    [
        (["seed=3"], [], "seed was 3, now 0"),
        ([], ["gamma=0.9", "resume_changed=true"], "gamma was 0.99, now 0.9.*add init_from="),
        ([], ["env_args.g=3"], "env_args.g was not set, now 3"),
        ([], ["ppo.initial_std=2"], "ppo.initial_std was 0.5, now 2"),
    ],
)
def test_another_experiment_is_refused_with_the_difference(before, now, message):
    with pytest.raises(InputError, match=message):
        resume(before, now)


def test_the_default_directory_follows_the_experiment_and_not_where_it_runs():
    keys = ["steps=10", "actors=3", "seed=1"]
    longer, wider, reseeded = (resolve("env=Pendulum-v1", key)[0].run_dir for key in keys)
    assert longer == wider != reseeded


@pytest.mark.parametrize(
    ("keys", "device"),
    [
        ([], "auto"),
        (["actor_device=cpu"], "cpu"),
        (["device=cpu"], "cpu"),
        (["actors=8"], "cpu"),
        (["network.encoder=none"], "cpu"),
    ],
)
def test_a_few_actors_with_a_vector_form_of_images_may_act_on_a_gpu(keys, device):
    assert resolve("env=worker_envs:Pictures-v0", *keys)[0].actor_device == device


def test_a_refusal_shows_few_changes_and_of_a_long_value_the_part_that_differs():
    request = Request(from_command_line(["env=Pendulum-v1", f"network.hidden=[{'8,' * 15}8]"]))
    stored, spaces = request.new_run, request.spaces
    many = {f"{number}{'k' * 5000}": "\x1b" + "v" * 5000 for number in range(100)}
    with pytest.raises(InputError, match=r"and 95 more\. Choose") as refusal:
        request.resumed(stored.model_copy(update={"env_args": many}), spaces)
    assert len(str(refusal.value)) < 1500 and str(refusal.value).isprintable()

    paths = (f"{'folder/' * 100}{name}{'/file' * 100}" for name in ("old", "new"))
    assert re.fullmatch(
        r"map was \S{,90}/old/\S{,90}, now \S{,90}/new/\S{,90}", _describe_change("map", *paths)
    )
