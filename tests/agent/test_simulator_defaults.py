"""How a request builds a batched simulator, how long it keeps it, and which defaults follow."""

from contextlib import closing

import batched_envs
import pytest
from batched_envs import built, open_instances
from builders import resolve, rollout_of

from distrl.agent.resolution import Request
from distrl.config.sources import from_command_line
from distrl.core.errors import InputError
from distrl.learner.api import dry_run

TENSORS = "env=batched_envs:Tensors"


def request_of(keys, **options):
    return Request(from_command_line(keys.split()), **options)


@pytest.mark.parametrize(
    ("keys", "envs"),
    [
        (TENSORS, 256),
        (f"{TENSORS} envs_per_actor=7", 7),
        (f"{TENSORS} env_args.num_envs=9 ppo.batch_size=4608", 9),
        (f"{TENSORS} ppo.batch_size=4800 actors=2", 100),
        (f"{TENSORS} ppo.batch_size=4800 ppo.rollout_length=48", 100),
        (f"{TENSORS} ppo.batch_size=512", 4),
        ("env=batched_envs:OnlyVector-v0", 256),
        ("env=batched_envs:fixed", 5),
        ("env=batched_envs:usually_twelve", 12),
    ],
)
def test_the_simulator_is_built_once_with_its_final_size(keys, envs):
    before = len(built)
    with closing(request_of(keys)) as request:
        assert request.new_run.envs_per_actor == request.simulator.num_envs == envs
    assert len(built) == before + 1 and not open_instances() and request.simulator is None


def test_without_a_device_it_gets_the_algorithms_number():
    config, _ = resolve("env=batched_envs:synchronous")
    assert (config.actors, config.envs_per_actor, config.ppo.rollout_length) == (1, 16, 128)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("env=batched_envs:fixed envs_per_actor=4", "of 5 environments, but envs_per_actor is 4"),
        (f"{TENSORS} env_args.num_envs=3 envs_per_actor=4", "remove env_args.num_envs"),
        (f"{TENSORS} algorithm=alphazero", "searches in single environments"),
        (f"{TENSORS} env_workers=2", "Remove env_workers"),
        (f"{TENSORS} vectorize=false", "Remove vectorize=false"),
        (f"{TENSORS} env_args.fall=true", "'fall'.*falls"),
        (f"{TENSORS} envs_per_actor=2 action_mask=info", "not discrete"),
        ("env=batched_envs:isaac algorithm=sac", "needs bounds on every action"),
    ],
)
def test_a_refusal_names_the_key_and_leaves_nothing_open(keys, message):
    with pytest.raises(InputError, match=message) as refusal:
        request_of(keys)
    assert refusal.traceback and not open_instances()


def test_bounds_can_be_set_on_the_outermost_wrapper():
    _, spaces = resolve("env=batched_envs:bounded_isaac", "algorithm=sac", "envs_per_actor=2")
    assert (spaces.action.low, spaces.action.high) == ((-2,), (2,))


def test_a_request_that_is_dropped_closes_its_simulator():
    request = request_of(TENSORS)
    assert open_instances()
    del request
    assert not open_instances()


def test_a_check_builds_one_instance_also_to_look_for_a_reward_signal(monkeypatch):
    monkeypatch.setattr("distrl.agent.checks.strings_in", lambda _: set())
    monkeypatch.setattr("distrl.agent.checks._MAX_STEPS", 3)
    before, keys = len(built), [TENSORS, "envs_per_actor=3", "ppo.rollout_length=4"]
    dry_run(from_command_line([*keys, "rewards.bonus.weight=1"]))
    assert len(built) == before + 1 and not open_instances()
    with pytest.raises(InputError, match="Did you mean 'bonus'"):
        dry_run(from_command_line([*keys, "rewards.bonsu.weight=1"]))


@pytest.mark.parametrize("name", ["Serial", "serial", "single_after_all"])
def test_a_single_environment_keeps_its_own_num_envs_and_device(name):
    with closing(rollout_of(f"env=batched_envs:{name}", "env_workers=0", "ppo.rollout_length=2")) as rollout:
        assert set(rollout.collect()["episode_return"]) == {1}


@pytest.mark.parametrize("key", ["vectorize=false", "env_workers=2"])
def test_a_function_that_makes_either_kind_keeps_its_default_where_single_environments_are_needed(key):
    with closing(request_of(f"env=batched_envs:either {key} rewards.bonus.weight=1")) as request:
        assert request.simulator is None and not request.new_run.vectorize


@pytest.mark.parametrize(
    ("keys", "options", "is_resident"),
    [
        (TENSORS, {"local_actors": True}, True),
        (TENSORS, {"local_actors": True, "ranks": 3}, True),
        (TENSORS, {}, False),
        (f"{TENSORS} actors=2", {"local_actors": True}, False),
        (f"{TENSORS} listen=tcp://127.0.0.1:0", {"local_actors": True}, False),
        ("env=batched_envs:synchronous", {"local_actors": True}, False),
    ],
)
def test_only_tensors_with_one_private_actor_for_each_rank_are_resident(keys, options, is_resident):
    assert request_of(f"{keys} envs_per_actor=2", **options).is_resident == is_resident


@pytest.mark.parametrize(
    ("device", "ranks", "given"), [("auto", 1, "cuda:0"), ("auto", 2, "cuda:1"), ("cpu", 2, "cpu")]
)
def test_auto_is_a_gpu_and_each_rank_has_its_own(device, ranks, given, monkeypatch):
    monkeypatch.setattr("distrl.compute.device.choose_device", lambda name: name.replace("auto", "cuda"))
    request = request_of(f"env={__name__}:noting_device device={device}", ranks=ranks, local_rank=ranks - 1)
    with closing(request):
        assert request.simulator.metadata["device"] == given


def noting_device(device):
    simulator = batched_envs.Tensors(2)
    simulator.metadata["device"] = device
    return simulator


def test_many_environments_get_short_rollouts_and_enough_steps():
    config, _ = resolve(TENSORS, "envs_per_actor=512")
    assert (config.ppo.rollout_length, config.ppo.batch_size, config.ppo.desired_kl) == (24, 512 * 24, 0.01)
    assert config.steps == 200 * config.ppo.batch_size
    config, _ = resolve(TENSORS, "algorithm=sac")
    assert config.eval_every is None and config.ddpg.updates_per_step == 4 / 256
    assert resolve("env=CartPole-v1", "envs_per_actor=512")[0].ppo.rollout_length == 128


def test_a_users_schedule_is_not_replaced_by_steering():
    assert resolve(TENSORS, "ppo.learning_rate={start: 1e-3, end: 0}")[0].ppo.desired_kl is None
    assert resolve(TENSORS, "ppo.learning_rate=3e-4")[0].ppo.desired_kl == 0.01


@pytest.mark.parametrize(("before", "now"), [(128, 8), (8, 128), (128, 256)])
def test_a_resumed_run_keeps_its_settings_at_another_size(before, now):
    stored, spaces = resolve(TENSORS, f"envs_per_actor={before}")
    config = request_of(f"{TENSORS} envs_per_actor={now}").resumed(stored, spaces)
    assert config.ppo == stored.ppo and config.envs_per_actor == now
