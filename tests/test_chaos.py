import base64
import contextlib
import json
import os
import re
import signal
import socket
from collections import Counter
from pathlib import Path

import psutil
import pytest
from commands import PATIENCE, is_gone, wait_until
from zmq.utils import z85

from benchmarks.chaos import checks, network, schedule
from benchmarks.chaos.record import Footprint, Life, Loss, Record, Scrape, Struck
from benchmarks.chaos.schedule import Fault

KEY = bytes(range(100, 132))

# It sleeps, so that a run which lasts for the faults does not also take a core for that long.
UNHURRIED = """
import time
from toy_envs import Target

class Unhurried(Target):
    def step(self, action):
        time.sleep(0.004)
        return super().step(action)
"""
SHORT_FORM = (
    *("--seconds=8", "--seed=1", "--least-steps=6000", "--score=-1", "env=unhurried:Unhurried"),
    *("ppo.rollout_length=16", "ppo.max_lag=0", "checkpoint_seconds=0.5", "record_every=1"),
)


@pytest.fixture
def needs_namespaces():
    try:
        network.require_support()
    except network.Unsupported as error:
        pytest.skip(str(error))


@pytest.fixture
def chaos(needs_namespaces, commands, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (tmp_path / "unhurried.py").write_text(UNHURRIED)
    return lambda *arguments: commands.python("-m", "benchmarks.chaos", *arguments)


@pytest.mark.slow
def test_a_run_with_every_kind_of_fault_passes_every_check(chaos):
    run = chaos(*SHORT_FORM)
    assert run.wait(600) == 0, run.out + run.err
    assert "2 kill, 1 freeze, 1 cut, 1 slow, 1 fill, 1 partition, 1 damage, 1 rename, 1 delete" in run.out
    assert "1 tear, 1 move, 1 corrupt" in run.out
    assert re.search(
        r"10 checkpoints, [1-5] best policies, 5 configs, .* [1-9][\d,]* recorded chunks", run.out
    )


@pytest.mark.slow
def test_a_stored_replay_outlasts_every_fault_on_a_live_runs_files(chaos):
    only = (f"--only={kind}" for kind in ("fill", "damage", "rename", "delete"))
    keys = ("env=unhurried:Unhurried", "ddpg.warmup_steps=200", "ddpg.updates_per_step=0.01")
    keys += ("eval_every=null", "checkpoint_seconds=0.2")
    run = chaos("--algorithm=ddpg", "--seconds=1", "--least-steps=0", "--score=-1e9", *only, *keys)
    assert run.wait(600) == 0, run.out + run.err
    assert re.search(r" [1-9][\d,]* rows of replay", run.out)


@pytest.mark.slow
def test_self_play_goes_on_with_its_pool_when_actors_and_the_learner_are_killed(chaos):
    only = (f"--only={kind}" for kind in ("kill", "tear", "corrupt"))
    keys = ("env=team_envs:Duel", "ppo.batch_size=256", "ppo.rollout_length=8", "opponents.every=500")
    run = chaos("--algorithm=self-play", "--seconds=1", "--least-steps=30000", "--score=0.8", *only, *keys)
    assert run.wait(600) == 0, run.out + run.err


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_harness_leaves_no_process_to_hold_a_namespace(chaos, tmp_path, number, status):
    hosts = Path("/etc/hosts").read_text()
    run = chaos(*SHORT_FORM)
    wait_until(lambda: any(log.stat().st_size for log in tmp_path.glob("distrl-chaos-*/steady.log")))
    started = psutil.Process(run.pid).children(recursive=True)
    assert len(started) > 2 * len(schedule.HOSTS)
    assert Path("/etc/hosts").read_text() == hosts
    assert str(tmp_path) not in Path("/proc/self/mounts").read_text()
    run.send_signal(number)
    assert "Traceback" not in run.ends_with(status).err
    wait_until(lambda: all(map(is_gone, started)))


def test_a_frozen_process_thaws_when_the_harness_is_killed(chaos, commands):
    victim = psutil.Process(commands.python("-c", "import signal; signal.pause()").pid)
    script = f"with faults.frozen({victim.pid}): signal.pause()"
    harness = commands.python("-c", f"import signal; from benchmarks.chaos import faults\n{script}")
    wait_until(lambda: victim.status() == psutil.STATUS_STOPPED)
    harness.kill()
    wait_until(lambda: victim.status() == psutil.STATUS_SLEEPING)


def test_links_are_really_cut_slowed_and_moved(needs_namespaces, tmp_path):
    with contextlib.ExitStack() as resources:
        net = network.Network(["learner", "actor"], tmp_path, resources)
        learner, actor = net.hosts.values()
        server = resources.enter_context(learner.socket())
        server.bind(("0.0.0.0", 5555))
        server.listen()

        def address():
            return actor.run("getent hosts", network.LEARNER_NAME).split()[0]

        def connect(seconds=PATIENCE):
            client = resources.enter_context(actor.socket())
            client.settimeout(seconds)
            client.connect((address(), 5555))
            return client, resources.enter_context(server.accept()[0])

        client, accepted = connect()
        with net.slowed("actor", 1000):
            client.sendall(bytes(10_000))
            assert len(accepted.recv(10_000, socket.MSG_WAITALL)) == 10_000
            (queue,) = json.loads(actor.run("tc -json -statistics qdisc show dev eth0"))
            assert queue["options"]["rate"] == 125_000 and queue["bytes"] > 10_000
        with net.cut("actor"), pytest.raises(TimeoutError):
            connect(seconds=0.2)
        first = address()
        net.renumber("learner")
        assert connect()[1].getsockname()[0] == address() != first
        assert first not in learner.run("ip address")
        assert "default" not in actor.run("ip route")


def test_a_user_without_root_is_told_so(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000, raising=False)
    with pytest.raises(network.Unsupported, match="as root"):
        network.require_support()


def test_the_full_schedule_is_seeded_and_has_brief_and_long_faults_around_one_long_life():
    faults = schedule.plan(600, 120, seed=0)
    assert faults == schedule.plan(600, 120, seed=0) != schedule.plan(600, 120, seed=1)
    assert len(faults) == 120
    assert {fault.host for fault in faults} == set(schedule.HOSTS) - {schedule.STEADY}
    forms = Counter((fault.kind, fault.is_long) for fault in faults)
    for kind in ("freeze", "cut", "slow", "partition", "move"):
        assert forms[kind, True] and forms[kind, False]
    assert not [fault for fault in faults if fault.kind in schedule.RESTARTS and 180 < fault.at < 450]


def life(born, resumed, seconds, whole, **more):
    """Trains on 100 steps a second, has 20 queued, and has discarded 30."""
    scrapes = [
        Scrape(
            born + age,
            {
                "env_steps": resumed + 100 * age,
                "trained_steps": 100 * age,
                "queued_steps": 20,
                "received_steps": 100 * age + 50,
                "discarded_steps/stale": 30,
                "refused_messages": 0,
                "refused_connections": 0,
                "actor_failures": 0,
            },
        )
        for age in range(1, seconds + 1)
    ]
    return Life(resumed, scrapes, [Footprint(one.at, 200.0, 30) for one in scrapes], whole, **more)


@pytest.fixture
def record():
    """The first learner loses 200 steps. The second saves 100 that no scrape has seen."""
    last = life(130, 10_900, 10, {10_900, 11_900})
    last.scrapes[-1].figures.update({"queued_steps": 0, "discarded_steps/run_ended": 20})
    return Record(
        lives=[
            life(0, 0, 10, {0, 500, 800}, torn=(".step-1000.part", 99), was_killed=True),
            life(20, 800, 100, {800, 10_900}),
            last,
        ],
        struck=[
            Struck(Fault(0, "learner", "tear", 1, 0), 10, 21),
            Struck(Fault(0, "pool", "slow", 1, 0), 40, 60),
        ],
        steady=[Footprint(at, 50.0, 20) for at in range(140)],
        losses=[Loss("fill", "rows of replay", 500, 0)],
        other_runs={"run": []},
        sent=11_200,
        statuses={"learner": 0, "pool": 0},
        summary={"status": "finished", "env_steps": 11_900},
        score=-90,
        secrets=[KEY],
        logs={"pool.log": b"The run is over.\n"},
        run_files={"metrics.jsonl": b'{"env_steps": 1}\n{"env_steps": 2}\n'},
    )


def verdicts(record):
    return {verdict.name: verdict for verdict in checks.check_all(record, 2, -100, is_full_form=True)}


def test_a_sound_record_passes_and_its_steps_add_up(record):
    results = verdicts(record)
    assert not [verdict for verdict in results.values() if verdict.problems]
    expected = "11,900 kept + 200 rolled back + 20 queued at a stop + 90 stale + 20 run_ended"
    assert results["totals"].figures == f"12,230 received = {expected}"


def shift(record, start=1, scrape=50, **changes):
    figures = record.lives[start].scrapes[scrape].figures
    figures.update({name: figures[name] + change for name, change in changes.items()})


def stall(record):
    del record.lives[1].scrapes[22:36]


def crawl(record):
    for at, figures in record.lives[1].scrapes:
        figures["trained_steps"] -= 90 * min(max(at - 40, 0), 20)


def leak(samples, mib=0.0, files=0.0):
    samples[:] = [Footprint(at, size + mib * at, count + int(files * at)) for at, size, count in samples]


FLAWS = [
    ("faults", lambda record: record.struck.pop()),
    ("faults", lambda record: setattr(record.lives[0], "torn", None)),
    ("ending", lambda record: record.statuses.update(pool=1)),
    ("ending", lambda record: record.summary.update(status="interrupted")),
    ("score", lambda record: setattr(record, "score", -101)),
    ("score", lambda record: setattr(record, "score", float("nan"))),
    ("balance", lambda record: shift(record, received_steps=1)),
    ("balance", lambda record: shift(record, received_steps=1, trained_steps=1)),
    ("balance", lambda record: shift(record, refused_messages=1)),
    ("balance", lambda record: shift(record, refused_connections=1)),
    ("balance", lambda record: shift(record, actor_failures=1)),
    ("balance", lambda record: record.lives[0].scrapes[0].figures.update(policy_lag=0.2, max_lag=0)),
    ("totals", lambda record: record.summary.update(env_steps=12_100)),
    ("totals", lambda record: setattr(record.lives[0], "was_killed", False)),
    ("totals", lambda record: record.lives[0].whole.remove(800)),
    ("totals", lambda record: record.lives[0].scrapes[-1].figures.update(received_steps=1051)),
    ("totals", lambda record: shift(record, -1, -1, queued_steps=1, received_steps=1)),
    ("totals", lambda record: shift(record, -1, -1, env_steps=-1, trained_steps=-1, received_steps=-1)),
    ("lost", lambda record: setattr(record, "sent", 11_800)),
    ("sent", lambda record: setattr(record, "sent", 11_179)),
    ("resumes", lambda record: setattr(record.lives[1], "resumed", 500)),
    ("resumes", lambda record: record.lives[0].damaged.add(1000)),
    ("kept", lambda record: record.losses.append(Loss("fill", "rows of replay", 500, 1))),
    ("other runs", lambda record: record.other_runs["run"].append("summary.json")),
    ("pauses", stall),
    ("pace", crawl),
    ("logs", lambda record: record.logs.update(other=b"Traceback (most recent call last):")),
    ("files", lambda record: record.run_files.update({"checkpoints/.step-1000.part": b""})),
    ("files", lambda record: record.run_files.update({"metrics.jsonl": b'{"env_steps": 1}\n{"env_'})),
    ("files", lambda record: record.run_files.update({"metrics.jsonl": b'{"env_steps":2}\n{"env_steps":1}'})),
    ("secrecy", lambda record: record.logs.update(other=b"key " + z85.encode(KEY))),
    ("secrecy", lambda record: record.run_files.update(other=base64.b64encode(KEY))),
    ("secrecy", lambda record: record.scraped.extend(KEY.hex().encode())),
    ("secrecy", lambda record: record.secrets.clear()),
    ("actor memory", lambda record: leak(record.steady, mib=0.1)),
    ("actor memory", lambda record: leak(record.steady, files=0.1)),
    ("learner memory", lambda record: leak(record.lives[1].footprints, mib=0.1)),
    ("restart memory", lambda record: leak(record.lives[2].footprints, mib=0.1)),
    ("restart memory", lambda record: record.lives[2].footprints.clear()),
]


@pytest.mark.parametrize(("check", "flaw"), FLAWS, ids=[check for check, _ in FLAWS])
def test_a_flaw_fails_its_check(record, check, flaw):
    flaw(record)
    assert verdicts(record)[check].problems


def test_every_check_has_a_flaw_that_fails_it(record):
    assert set(verdicts(record)) == {check for check, _ in FLAWS}


def test_the_short_form_checks_nothing_by_the_clock(record):
    stall(record)
    assert not [
        verdict for verdict in checks.check_all(record, 2, -100, is_full_form=False) if verdict.problems
    ]


def test_a_pause_is_excused_while_the_learner_is_cut_off(record):
    stall(record)
    record.struck.append(Struck(Fault(0, "learner", "partition", 14, 0), 42, 57))
    assert not verdicts(record)["pauses"].problems
