import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import worker_envs
from builders import resolve, rollout_of

import distrl
from distrl.actor.batches import Host, StepTime, default_workers, open_batches
from distrl.core.errors import InputError, RunError
from distrl.envs.worker_pool import WorkerBatch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")

SMALL = ("actors=1", "envs_per_actor=5", "ppo.rollout_length=12")


def played(*arguments):
    with closing(rollout_of(*SMALL, *arguments, greedy=True)) as rollout:
        fragments = [rollout.collect().arrays for _ in range(2)]
        return fragments, rollout.info.drain(), [type(part.envs) for part in rollout._groups]


@pytest.mark.parametrize(
    "arguments",
    [
        ("env=toy_envs:Counter", "rewards.step=0.5"),
        ("env=toy_envs:Strict", "env_args.source=method"),
        ("env=toy_envs:Watched", "network.encoder=none"),
        ("env=toy_envs:Loose", "env_args.options.pay=2"),
        ("env=worker_envs:Nested",),
        ("env=worker_envs:Relay",),
    ],
    ids=lambda arguments: arguments[0],
)
def test_workers_give_the_data_that_the_actor_would_get_by_itself(arguments):
    expected, expected_info, _ = played(*arguments, "env_workers=0")
    found, info, kinds = played(*arguments, "env_workers=3")
    assert kinds == [WorkerBatch] * 2 and len(expected[0]["episode_return"])
    assert info == expected_info
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name in theirs:
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-5, err_msg=name, strict=True)


def test_a_deterministic_run_has_the_same_bits_with_any_number_of_workers():
    def fragment(workers):
        keys = ("env=Pendulum-v1", "deterministic=true", f"env_workers={workers}")
        with closing(rollout_of(*SMALL, *keys)) as rollout:
            return rollout.collect().arrays

    np.testing.assert_equal(fragment(2), fragment(0))


def failure(*arguments):
    with pytest.raises(RunError) as raised, closing(rollout_of(*SMALL, *arguments)) as rollout:
        rollout.collect()
    return str(raised.value)


@pytest.mark.parametrize("fault", ["raise", "nan_obs", "old_api", "list_reward", "list_info", "shape"])
def test_a_fault_in_a_worker_has_the_message_that_it_has_in_the_actor(fault):
    keys = ("env=toy_envs:Faulty", f"env_args={{fault: {fault}, at: 3}}", "envs_per_actor=1")
    assert failure(*keys, "env_workers=1") == failure(*keys, "env_workers=0")


def test_the_actor_checks_an_observation_that_a_worker_has_only_copied():
    keys = ("env=worker_envs:Numbered", "env_args.fault=nan", "env_workers=2")
    assert failure(*keys).endswith("observation holds NaN at index 0")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("crash", "the worker with the env_index 3 was killed by signal 9"),
        ("hang", "the worker with the env_index 3 has been in one step for 2 s"),
        ("close", "OSError: cannot hang up"),
    ],
)
def test_a_worker_that_dies_or_hangs_is_named_and_leaves_nothing_behind(fault, message, capfd):
    before = set(psutil.Process().children(recursive=True))
    keys = ("env=worker_envs:Numbered", f"env_args.fault={fault}", "env_workers=5")
    assert message in failure(*keys, f"stall_seconds={2 if fault == 'hang' else 60}")
    assert not psutil.wait_procs(set(psutil.Process().children(recursive=True)) - before, 5)[1]
    assert fault != "hang" or "worker_envs.py" in capfd.readouterr().err


def test_workers_are_light_and_go_with_an_actor_that_is_killed():
    script = (
        "from distrl.envs.worker_pool import WorkerPool; from distrl.envs.reader import StepReader;"
        "import time; from distrl.envs.spaces import describe_env; import worker_envs;"
        "spaces = describe_env(worker_envs.Numbered(0)); reader = StepReader(spaces, 'none', {});"
        "from distrl.envs.script_envs import EnvRecipe;"
        "pool = WorkerPool(EnvRecipe('worker_envs:Numbered', {}), range(3), 3, reader, spaces.action, 60);"
        "print(pool.batches(1)[0][0].reset(0).obs['obs'][:, 1].sum(), flush=True); time.sleep(60)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as actor:
        try:
            heavy_imports = float(actor.stdout.readline())
            family = psutil.Process(actor.pid).children(recursive=True)
            for process in family:  # so that only the kernel can end them
                process.send_signal(signal.SIGSTOP)
        finally:
            actor.kill()
    assert heavy_imports == 0 and len(family) == 4
    deadline = time.monotonic() + 10
    while any(map(is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not any(map(is_alive, family))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_a_class_from_a_notebook_trains_in_workers_and_no_two_open_copies_share_an_index():
    class Exclusive(gym.Wrapper):
        def __init__(self, env_index):
            super().__init__(gym.make("CartPole-v1"))
            self.lock = f"open{env_index}"
            os.mkdir(self.lock)
            Path(f"made{env_index}").touch()

        def close(self):
            os.rmdir(self.lock)

    ppo = {"rollout_length": 16, "epochs": 1, "max_lag": 0}
    keys = {"actors": 2, "envs_per_actor": 2, "env_workers": 2, "eval_every": 64, "eval_episodes": 1}
    run = distrl.train(env=Exclusive, **keys, ppo=ppo, steps=256, compile="eager", deterministic=True)
    made = {int(path.name.removeprefix("made")) for path in Path().glob("made*")}
    assert run.summary["env_steps"] == 256
    assert made - {-2, -3} == {-1, 0, 1, 2, 3} and made & {-2, -3}
    assert not list(Path().glob("open*"))


def test_environments_that_wait_get_a_worker_each_by_default():
    with closing(rollout_of(*SMALL, "env=sleepy:Sleepy")) as rollout:
        assert [len(part.envs._workers) for part in rollout._groups] == [2, 3]


@pytest.mark.parametrize("seconds", [0, 0.002])
def test_copies_that_share_a_variable_stay_together_and_none_is_closed_early(seconds, monkeypatch):
    config, spaces = resolve(*SMALL, "env=worker_envs:Counting", f"env_args.seconds={seconds}")
    monkeypatch.setattr(worker_envs.Counting, "made", 0)
    monkeypatch.setattr(worker_envs.Counting, "is_closed", False)
    with ExitStack() as resources:
        ((envs, _),) = open_batches(config, spaces, 0, Host(1), resources)
        envs.reset(0), envs.send(np.zeros(5, int))
        assert envs.receive().obs["obs"][:, 0].tolist() == [0, 1, 2, 3, 4]


def test_environments_are_closed_even_in_the_middle_of_a_step():
    assert "has been in one step" in failure("env=worker_envs:Stuck", "env_workers=2", "stall_seconds=2")
    assert all(Path(f"closed{index}").exists() for index in range(5))


def test_workers_start_whatever_the_environments_import_has_done_to_the_actor():
    Path("assets").mkdir()
    Path("moving.py").write_text(
        "import os, socket\nfrom worker_envs import Numbered\nos.chdir('assets')\nsocket.setdefaulttimeout(5)"
    )
    config, spaces = resolve(*SMALL, "env=worker_envs:Numbered", "env_workers=2")
    with ExitStack() as resources:
        resources.callback(socket.setdefaulttimeout, None)
        config = config.model_copy(update={"env": "moving:Numbered"})
        halves = open_batches(config, spaces, 0, Host.shared(1, beside_learner=False), resources)
        assert [envs.reset(0).obs["obs"][:, 0].tolist() for envs, _ in halves] == [[0, 1], [2, 3, 4]]


@pytest.mark.parametrize(
    ("step", "cores", "memory", "workers"),
    [
        (StepTime(1e-4, 1e-4), 8, 1e12, 0),  # quick
        (StepTime(5e-3, 5e-3), 1, 1e12, 0),  # computes, and there is no other core
        (StepTime(5e-3, 5e-3), 4, 1e12, 8),
        (StepTime(5e-3, 1e-4), 1, 1e12, 64),  # waits
        (StepTime(5e-3, 1e-4), 1, 1e9, 10),
    ],
)
def test_the_default_follows_the_step_the_cores_and_the_memory(step, cores, memory, workers):
    assert default_workers(step, 64, Host(cores, memory), worker_bytes=10**8) == workers


@pytest.mark.parametrize(
    ("env", "message"), [("distrl/TicTacToe-v0", "raise actors"), ("envpool:CartPole-v1", "num_threads")]
)
def test_workers_are_refused_where_they_cannot_be(env, message):
    with pytest.raises(InputError, match=message):
        resolve(f"env={env}", "env_workers=2")
