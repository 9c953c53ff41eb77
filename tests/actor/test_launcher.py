"""Actors that crash or hang, and their replacements."""

from pathlib import Path

import psutil
import pytest
from commands import free_port, scrape, wait_until

from distrl.actor.launcher import MAX_CRASHES

ENDLESS = ("steps=1e9", "run_dir=run", "compile=traced", "learner_threads=1")


@pytest.mark.slow
def test_an_actor_that_crashes_or_hangs_is_replaced_and_the_run_goes_on(commands):
    port = free_port()
    keys = ("env=fickle_envs:Fickle", "actors=1", "ppo.max_lag=0", "stall_seconds=4", f"metrics_port={port}")
    train = commands.start("train", *keys, *ENDLESS)

    def advance():
        before = wait_until(lambda: scrape(port).get("distrl_env_steps_total"))
        wait_until(lambda: scrape(port)["distrl_env_steps_total"] > before + 4000)

    advance()
    for lost, fault in enumerate(("crash", "hang", "hang_natively"), 1):
        Path(fault).touch()
        wait_until(lambda lost=lost: scrape(port)["distrl_actor_restarts_total"] >= lost)
        advance()
    assert "ended with status 7. Starting another" in train.err
    assert "raise stall_seconds" in train.err
    assert train.err.count('fickle_envs.py", line') == 2
    assert len(psutil.Process(train.pid).children()) == 1


@pytest.mark.slow
def test_a_wrong_key_ends_actors_at_once_and_the_right_one_trains_in_secret(commands):
    count, address = 2, f"tcp://127.0.0.1:{free_port()}"
    commands.run("keygen", "ours")
    commands.run("keygen", "theirs")
    keys = ("env=CartPole-v1", *ENDLESS, "steps=1", f"listen={address}", "keys=ours", "compression=zstd")
    learner = commands.start("learner", *keys, "linger_seconds=1000")

    def run_actors(keys, status):
        return commands.run("actor", "--learner", address, "--count", count, "--keys", keys, status=status)

    assert run_actors("theirs", 2).err.count("does not have the key") == count
    run_actors("ours", 0)
    assert "The run is over" in run_actors("ours", 0).err
    learner.terminate()
    learner.ends_with(0)
    secrets = [path.read_bytes().strip().partition(b":")[2] for path in Path("ours").glob("*.secret")]
    files = [*Path().glob("*.err"), *Path().glob("*.out"), *filter(Path.is_file, Path("run").rglob("*"))]
    assert len(secrets) == 2
    assert not any(secret in path.read_bytes() for secret in secrets for path in files)


@pytest.mark.slow
def test_a_crash_loop_ends_the_run_with_its_cause(commands):
    small = ("envs_per_actor=1", "ppo.rollout_length=8")
    keys = ("env=toy_envs:Faulty", "env_args={fault: raise, at: 9}", "actors=1", *small, *ENDLESS)
    shown = commands.run("train", *keys, status=1).err
    assert shown.count("Starting another") == MAX_CRASHES - 1
    assert f"crashed {MAX_CRASHES} times in a row" in shown
    assert shown.count("ZeroDivisionError: the gearbox jammed") == 1


@pytest.mark.slow
def test_an_error_that_every_actor_meets_at_its_start_is_shown_once_and_none_is_replaced(commands):
    keys = ("env=toy_envs:Faulty", "env_args={fault: raise, at: 1}", "actors=2", *ENDLESS)
    shown = commands.run("train", *keys, status=1).err
    assert shown.count("ZeroDivisionError: the gearbox jammed") == 1
    assert "Starting another" not in shown and "same error" not in shown
    assert "failed before its first fragment" in shown


@pytest.mark.slow
def test_an_actor_that_alone_fails_at_its_start_is_replaced_once_another_has_delivered(commands):
    train = commands.start("train", "env=toy_envs:one_fails", "actors=2", *ENDLESS)
    wait_until(lambda: "Actor 2" in train.err or train.poll() is not None)
    assert "failed before its first fragment. Starting another" in train.err and train.poll() is None


def test_a_group_with_no_learner_gives_up_after_its_patience(commands):
    options = "--learner", f"tcp://127.0.0.1:{free_port()}", "--count", 2, "--patience", 0.1
    assert commands.run("actor", *options, status=1).err.count("error: No learner at") == 2


@pytest.mark.slow
def test_listening_beyond_loopback_needs_keys_or_consent(commands):
    keys = ("env=CartPole-v1", "listen=tcp://0.0.0.0:0", "run_dir=run")
    assert "distrl keygen" in commands.run("learner", *keys, status=2).err
    assert not Path("run").exists()
    commands.run("check", *keys, "insecure=true")
