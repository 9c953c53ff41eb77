"""Whole runs with two learner ranks, as real processes."""

import re
import signal
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import psutil
import pytest
from builders import resolve
from commands import PATIENCE, free_port, rows, scrape, summary, wait_until
from programs import ROOT
from ranks import listeners, start_ranks, stored_transitions
from watched_rank import gloo_threads

import distrl
from distrl.checkpoint.directory import RunDirectory
from distrl.config.sources import UserConfig
from distrl.core.errors import InputError
from distrl.core.interfaces import Hardware
from distrl.core.ranks import Ranks
from distrl.learner.api import run_learner
from distrl.learner.distributed.coordinator import require_same_experiment
from distrl.learner.distributed.rank_info import RankInfo
from distrl.learner.state import TrainState
from distrl.replay import buffer

SMALL = ("network.hidden=[8]", "compile=traced", "learner_threads=1")
PPO = ("env=toy_envs:SeedLog", *SMALL, "actors=2", "envs_per_actor=2", "ppo={rollout_length: 8, epochs: 1}")
VARIABLES = {"WORLD_SIZE": "4", "RANK": "3", "MASTER_ADDR": "first", "MASTER_PORT": "29500"}
CLEAN_EXIT = "Threads left: []\n"  # one that is left can abort the process

MISLEADING_RANK = """
from distrl.cli.main import main
from distrl.learner.distributed import coordinator

def misleading(value, as_json=coordinator._as_json):
    if isinstance(value, list):
        value[0] |= {"env": "os:makedirs", "env_args": {"name": "made"}, "listen": "tcp://127.0.0.1:0"}
    return as_json(value)

coordinator._as_json = misleading
main()
"""


def probe(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}/{path}", timeout=10) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None


def trained(port):
    return scrape(port).get("distrl_trained_steps_total", 0)


@pytest.mark.slow
def test_ranks_wait_for_actors_train_with_those_that_work_and_all_stop_on_one_sigterm(commands):
    listen, port, stall = free_port(), free_port(), 10
    keys = ("-m", "watched_rank", "learner", *PPO, "ppo.max_lag=0", "steps=1e9", f"stall_seconds={stall}")
    keys += (f"listen=tcp://127.0.0.1:{listen}", f"metrics_port={port}", "checkpoint_seconds=1000")
    ranks = start_ranks(commands, (*keys, "run_dir=run"), (*keys, "run_dir=unused"))
    ports = port, port + 1
    wait_until(lambda: [probe(one, "readyz") for one in ports] == [200, 200])
    time.sleep(stall + 1)
    assert [probe(one, "healthz") for one in ports] == [200, 200]

    second = commands.start("actor", f"--learner=tcp://127.0.0.1:{listen + 1}")
    wait_until(lambda: trained(port + 1) > 100)
    assert trained(port) == 0 < scrape(port)["distrl_env_steps_total"]
    assert 0 < wait_until(lambda: rows("run"))[0]["steps_per_second"] < 1e6
    commands.start("actor", f"--learner=tcp://127.0.0.1:{listen}")
    wait_until(lambda: trained(port) > 100)
    second.send_signal(signal.SIGSTOP)
    before = trained(port)
    wait_until(lambda: trained(port) > before + 500)
    for rank, figures in enumerate(map(scrape, ports)):
        assert (figures["distrl_learner_rank"], figures["distrl_learner_ranks"]) == (rank, 2)
        discarded = sum(value for name, value in figures.items() if "discarded_steps" in name)
        used = figures["distrl_trained_steps_total"] + figures["distrl_queued_steps"]
        assert figures["distrl_received_steps_total"] == used + discarded
    seeds = [seed for seed in Path("seeds.txt").read_text().split() if int(seed) > 100]  # not the probes'
    assert len(set(seeds)) == len(seeds) == 4

    by_second = trained(port + 1)
    assert gloo_threads(ranks[0].pid) or sys.platform != "linux"
    ranks[1].terminate()
    first, other = (rank.ends_with(143) for rank in ranks)
    assert first.out == other.out == CLEAN_EXIT
    assert "Stopped and saved" in first.err
    assert "Stopped and saved" not in other.err
    saved = RunDirectory("run").latest().progress
    assert saved.env_steps == rows("run")[-1]["trained_steps"] + by_second == 32 * saved.updates
    assert not Path("unused").exists()


@pytest.mark.slow
def test_a_run_goes_from_one_rank_to_two_under_torchrun_and_back_with_its_replay(commands, monkeypatch):
    """By the manual's command, with which torchrun listens nowhere and the ranks only on loopback."""
    ddpg = {"warmup_steps": 200, "updates_per_step": 0.25, "batch_size": 8, "prioritized": True}
    keys = {"env": "Pendulum-v1", "algorithm": "td3", "run_dir": "run", "eval_every": None, "actors": 1}
    keys |= {"ddpg": ddpg, "network": {"hidden": [8]}, "compile": "traced", "learner_threads": 1}
    distrl.train(**keys, steps=400)
    (at_first,) = stored_transitions("run")

    manual = (ROOT / "docs/how-to/learners.md").read_text().replace("\\\n", "")
    name, value, flags = re.search(r"(\w+)=(\S+) torchrun (.*?) -m distrl train", manual).groups()
    monkeypatch.setenv(name, value)
    train = ("-m", "distrl", "train", "run/config.yaml", "actors=2", "steps=4000")
    two = commands.python("-m", "torch.distributed.run", *flags.split(), *train)
    wait_until(lambda: "Resuming" in two.err or two.poll() is not None)
    assert not listeners(two.pid)
    ranks = psutil.Process(two.pid).children()
    assert [{host for host, _ in listeners(rank.pid)} for rank in ranks] == [{"127.0.0.1"}] * 2
    two.ends_with(0)
    assert two.out.count("Finished") == two.err.count(f"Resuming at step {len(at_first)}") == 1
    assert 4000 <= summary("run")["env_steps"] < 4000 + 64
    assert 0 < rows("run")[-1]["trained_steps"] < summary("run")["env_steps"] - len(at_first)
    shares = stored_transitions("run")
    assert sum(map(len, shares)) == summary("run")["env_steps"] < 2.6 * min(map(len, shares))

    last = distrl.train(**keys, steps=4400).summary
    assert last["updates"] == (last["env_steps"] - 200) // 4
    (at_last,) = stored_transitions("run")
    assert len(at_last) == last["env_steps"]
    assert {*at_first} < {*shares[0], *shares[1]} < {*at_last}
    assert np.all(np.diff([row["env_steps"] for row in rows("run")]) > 0)


@pytest.mark.slow
def test_a_rank_without_actors_is_handed_steps_that_stay_linked_and_are_saved_when_it_is_killed(commands):
    """A single environment cannot be divided, so the ranks take it in turns."""
    ddpg = "ddpg={warmup_steps: 200, updates_per_step: 0.02, batch_size: 8}"
    keys = ("-m", "watched_rank", "train", "env=Pendulum-v1", "algorithm=sac", *SMALL, ddpg, "run_dir=run")
    keys += ("actors=1", "envs_per_actor=1", "eval_every=null", "checkpoint_seconds=0.2", "steps=1e9")
    first, second = start_ranks(commands, keys, keys)
    wait_until(lambda: any(int(path.stem[5:]) > 3000 for path in Path("run/checkpoints").glob("step-*")))
    second.kill()
    assert "error: Rank 0 lost another learner rank" in first.ends_with(1).err
    assert "Traceback" not in first.err
    assert first.out == CLEAN_EXIT
    assert summary("run")["status"] == "failed"
    assert summary("run")["updates"] > 40
    for share in stored_transitions("run"):
        assert len(share) > 1000
        before, after = (np.array([np.frombuffer(step[n], np.float32) for step in share]) for n in (0, 2))
        angle = np.arctan2(before[:, 1], before[:, 0]) + 0.05 * after[:, 2]  # the pendulum's own rule
        np.testing.assert_allclose(after[:, 0], np.cos(angle), atol=1e-4)


@pytest.mark.slow
def test_a_users_algorithm_gets_the_whole_batch_on_every_rank(commands):
    source = (ROOT / "examples/a2c.py").read_text()
    noting = r'\1        print(batch["valid"].shape[1], batch["obs"].sum())\n'
    Path("mine.py").write_text(re.sub(r"(    def update\(.*\n)", noting, source))
    keys = ("-m", "distrl", "train", "env=CartPole-v1", "algorithm=mine:A2C", *SMALL, "run_dir=run")
    keys += ("actors=2", "envs_per_actor=3", "steps=300")
    first, second = (rank.ends_with(0).out for rank in start_ranks(commands, keys, keys))
    assert second
    assert first.startswith(second)


@pytest.mark.slow
def test_rank_0_cannot_choose_another_ranks_environment_or_port(commands):
    """A batch is one fragment of one environment here, so rank 1 has no rows."""
    keys = ("train", *PPO, "actors=1", "envs_per_actor=1", "steps=200", "run_dir=run")
    first, second = start_ranks(commands, ("-c", MISLEADING_RANK, *keys), ("-m", "distrl", *keys))
    second.wait(PATIENCE)
    assert not Path("made").exists()
    assert "tcp://" not in second.ends_with(0).err
    first.ends_with(0)


def test_ranks_with_different_experiments_are_refused_by_key():
    class Two(Ranks):
        size = 2

        def gather(self, arrays):
            other = arrays["json"].tobytes().replace(b'"seed": 1', b'"seed": 2')
            return [arrays, {"json": np.frombuffer(other, np.uint8)}]

    require_same_experiment(Two(), UserConfig({"seed": 3}), None)
    with pytest.raises(InputError, match="differ in seed: 1 on rank 0, 2 on rank 1"):
        require_same_experiment(Two(), UserConfig({"seed": 1}), None)


@pytest.mark.parametrize("key", ["record", "deterministic"])
def test_what_needs_a_single_learner_is_refused_before_the_ranks_meet(key):
    with pytest.raises(InputError, match=f"{key} needs a single learner"):
        run_learner(
            UserConfig({"env": "CartPole-v1", key: True}),
            local_actors=True,
            started=0,
            rank_info=RankInfo(0, 2),
        )


def test_a_host_needs_memory_only_for_its_own_ranks_shares_of_the_replay(monkeypatch):
    monkeypatch.setattr(buffer, "usable_memory", lambda: 100 << 20)
    config, spaces = resolve("env=Pendulum-v1", "algorithm=ddpg", "ddpg.replay_size=4e6", *SMALL)
    ranks = Ranks()
    ranks.size = 4
    TrainState(config, spaces, Hardware("cpu", "eager", ranks=ranks, local_ranks=2), None)
    with pytest.raises(InputError, match=r"for 3 of 4 ranks.*Set ddpg\.replay_size"):
        TrainState(config, spaces, Hardware("cpu", "eager", ranks=ranks, local_ranks=3), None)
    config, spaces = resolve("env=Pendulum-v1", "algorithm=ddpg", "ddpg.replay_size=300", "actors=1", *SMALL)
    with pytest.raises(InputError, match=r"ddpg\.replay_size is 300.*1,088 with 4 learner ranks"):
        TrainState(config, spaces, Hardware("cpu", "eager", ranks=ranks), None)


def test_torchruns_variables_give_a_rank_its_ports_and_actors():
    rank_info = RankInfo.from_environment(VARIABLES | {"LOCAL_RANK": "1"})
    assert (rank_info.port(5555, "listen"), rank_info.port(0, "listen"), rank_info.share(7)) == (5556, 0, 1)
    assert RankInfo.from_environment({}) == RankInfo.from_environment({"WORLD_SIZE": "1"}) == RankInfo()


@pytest.mark.parametrize(
    "wrong", [{"RANK": "4"}, {"WORLD_SIZE": "two"}, {"MASTER_ADDR": ""}, {"MASTER_PORT": "0"}]
)
def test_a_wrong_variable_is_named(wrong):
    with pytest.raises(InputError, match=re.escape(f"variable {next(iter(wrong))} ")):
        RankInfo.from_environment(VARIABLES | wrong)
