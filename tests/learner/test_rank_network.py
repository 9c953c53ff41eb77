"""Where real ranks listen and dial. Beyond loopback, they do so only in networks that the tests make."""

import contextlib
import json
import re
import socket
import sys
from pathlib import Path

import pytest
from commands import PATIENCE, free_port, summary, wait_until

from benchmarks.chaos import network
from distrl.compute.rank_network import RankNetwork
from distrl.core.errors import InputError
from distrl.transport import keys

VARIABLES = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
ONLY_LOOPBACK = {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_NET": "Socket"}
UNDER_TORCHRUN = """
import os, torch
from ranks import listeners
from distrl.compute.group import DistributedRanks
from distrl.compute.rank_network import RankNetwork

group = DistributedRanks("cpu", 300)
total = group.sum(torch.tensor(group.rank + 1.0)).item()
listening = sorted({host for host, _ in listeners(os.getpid())})
store = torch.distributed.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
keys = [key for key in store.list_keys() if "distrl" in key]
mode = RankNetwork(os.environ).store_file.parents[1].stat().st_mode & 0o777
os.write(1, f"Sum {total:.0f}, listening on {listening}, keys {keys}, mode {mode:o}\\n".encode())
group.gather_ints(), group.close()
"""


class Hosts:
    """Two, joined by the networks 10.1.0.0, 10.2.0.0 and fd01::. Each one's own name leads to 10.2.0.N."""

    def __init__(self, directory, resources):
        self._directory, self._resources, self._started = directory, resources, 0
        self._hosts = [resources.enter_context(contextlib.closing(network.Host())) for _ in range(2)]
        (directory / "nsswitch.conf").write_text("hosts: files\n")
        for name in ("one", "two"):
            self._hosts[0].run(
                f"ip link add name {name} type veth peer name {name} netns {self._hosts[1].pid}"
            )
        for number, host in enumerate(self._hosts, 1):
            names = directory / f"hosts-{number}"
            names.write_text(
                f"127.0.0.1 localhost\n127.0.1.1 itself\n10.2.0.{number} {socket.gethostname()}\n"
            )
            host.run("mount --bind", names, "/etc/hosts")
            host.run("mount --bind", directory / "nsswitch.conf", "/etc/nsswitch.conf")
            host.run(f"ip address add 10.1.0.{number}/24 dev one")
            host.run(f"ip address add fd01::{number}/64 dev one nodad")
            host.run(f"ip address add 10.2.0.{number}/24 dev two")
            for name in ("lo", "one", "two"):
                host.run(f"ip link set dev {name} up")

    def publish(self, line):
        for number in (1, 2):
            with (self._directory / f"hosts-{number}").open("a") as file:
                file.write(f"{line}\n")

    def python(self, host, *arguments, **variables):
        self._started += 1
        log = self._directory / f"{self._started}.log"
        setting = [f"{name}={value}" for name, value in variables.items()]
        process = self._hosts[host].start(["env", *setting, sys.executable, *arguments], log)
        self._resources.callback(process.wait)
        self._resources.callback(process.kill)
        process.log = log.read_text
        return process

    def listening(self, host):
        return {line.split()[3] for line in self._hosts[host].run("ss -Hltn").splitlines()}


@pytest.fixture
def hosts(tmp_path):
    try:
        network.require_support()
    except network.Unsupported as error:
        pytest.skip(f"needs network namespaces: {error}")
    with contextlib.ExitStack() as resources:
        yield Hosts(tmp_path, resources)


def ended(process, status):
    assert process.wait(PATIENCE) == status, process.log()
    return process.log()


def findings(output):
    """Without what torch prints."""
    return [json.loads(line) for line in output.splitlines() if re.match(r'{"|\[\d+, "', line)]


def meetings(hosts, places, cases):
    """For each case, what each of the ranks on these hosts found."""
    listed = json.dumps([{"MASTER_PORT": str(29500 + n)} | case for n, case in enumerate(cases)])
    ranks = [hosts.python(host, "-m", "meetings", str(rank), listed) for rank, host in enumerate(places)]
    return list(zip(*(findings(ended(rank, 0)) for rank in ranks), strict=True))


@pytest.mark.slow
def test_ranks_of_one_host_listen_only_on_loopback_wherever_its_name_leads(hosts):
    cases = [
        ({"MASTER_ADDR": "127.0.0.1"}, "127.0.0.1"),
        ({"MASTER_ADDR": "::1"}, "::1"),
        ({"MASTER_ADDR": "localhost", "GLOO_SOCKET_IFNAME": "lo"}, "127.0.0.1"),
        ({"MASTER_ADDR": socket.gethostname(), "LOCAL_WORLD_SIZE": "2"}, "127.0.0.1"),
    ]
    for (first, second), (_, address) in zip(
        meetings(hosts, (0, 0), [one for one, _ in cases]), cases, strict=True
    ):
        assert first == {"sum": 3, "store": [address], "links": [address], "nccl": ONLY_LOOPBACK}
        assert second == first | {"store": []}


@pytest.mark.slow
def test_ranks_of_two_hosts_listen_only_on_the_way_to_rank_0_or_where_they_are_told(hosts):
    hosts.publish("10.1.0.1 first.test")
    chosen = {"GLOO_SOCKET_IFNAME": "two", "NCCL_SOCKET_IFNAME": "two"}
    cases = [{"MASTER_ADDR": name} for name in ("first.test", "fd01::1", "itself", "0.0.0.0")]
    cases.append({"MASTER_ADDR": "10.1.0.1"} | chosen)
    named, ipv6, itself, wildcard, told = meetings(hosts, (0, 1), [one | {"insecure": True} for one in cases])
    for pair, store, links in (
        (named, "10.1.0.1", "10.1.0."),
        (ipv6, "fd01::1", "fd01::"),
        (told, "10.1.0.1", "10.2.0."),
    ):
        assert [(one["sum"], one["store"], one["links"]) for one in pair] == [
            (3, [store], [f"{links}1"]),
            (3, [], [f"{links}2"]),
        ]
    assert named[1]["nccl"] == {"NCCL_SOCKET_IFNAME": "=one", "NCCL_SOCKET_FAMILY": "AF_INET"}
    assert ipv6[1]["nccl"] == {"NCCL_SOCKET_IFNAME": "=one", "NCCL_SOCKET_FAMILY": "AF_INET6"}
    assert told[1]["nccl"] == {}
    for status, message in (*itself, *wildcard):
        assert status == 2
        assert "where no other host finds rank 0" in message


@pytest.mark.slow
def test_each_rank_needs_its_own_consent_and_the_actors_still_need_their_keys(hosts):
    keys.generate("keys")
    learner = ("-m", "distrl", "learner", "env=CartPole-v1", "steps=1", "run_dir=run", "compile=eager")
    learner += ("linger_seconds=0", "ppo={rollout_length: 8, epochs: 1}")
    learner += ("keys=keys", "listen=tcp://127.0.0.1:5555", "metrics_port=null", "network.hidden=[8]")
    variables = VARIABLES | {"MASTER_ADDR": "first.test"}
    first = hosts.python(0, *learner, "insecure=true", RANK=0, **variables)
    refusal = ended(hosts.python(1, *learner, RANK=1, **variables), 2)
    assert "MASTER_ADDR is first.test" in refusal
    assert "set insecure=true" in refusal
    assert "Traceback" not in refusal

    second = hosts.python(1, *learner, "insecure=true", RANK=1, **variables)
    wait_until(lambda: all("Waiting for MASTER_ADDR=first.test" in one.log() for one in (first, second)))
    assert not hosts.listening(0)
    hosts.publish("10.1.0.1 first.test")  # as a pod gets its name after it has started
    wait_until(lambda: "127.0.0.1:5555" in hosts.listening(1))
    actor = ("-m", "distrl", "actor", "--learner=tcp://127.0.0.1:5555")
    assert "--keys" in ended(hosts.python(1, *actor), 2)
    for host in (0, 1):
        others = hosts.listening(host) - {"127.0.0.1:5555"}
        assert {one.partition(":")[0] for one in others} == {f"10.1.0.{host + 1}"}
    hosts.python(1, *actor, "--keys=keys")
    ended(first, 0), ended(second, 0)
    assert summary("run")["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--master-addr=127.0.0.1", "--master-port=29500"]])
def test_the_ranks_of_one_torchrun_keep_away_from_its_open_store(hosts, flags):
    Path("rank.py").write_text(UNDER_TORCHRUN)
    log = ended(hosts.python(0, "-m", "torch.distributed.run", "--nproc-per-node=2", *flags, "rank.py"), 0)
    assert log.count("Sum 3, listening on ['127.0.0.1'], keys [], mode 700") == 2


def test_ranks_refuse_the_open_store_of_a_torchrun_when_they_have_no_other():
    torchrun = {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RUN_ID": "none"}
    torchrun |= {"TORCHELASTIC_ERROR_FILE": "/logs/attempt_0/0/error.json", "LOCAL_WORLD_SIZE": "1"}
    with pytest.raises(InputError, match="torchrun listens on port 29500 of every interface"):
        RankNetwork(VARIABLES | torchrun).require_loopback(is_gpu=False)


@pytest.mark.parametrize(
    ("name", "value", "needs_gpu"),
    [
        ("MASTER_ADDR", "0.0.0.0", False),
        ("MASTER_ADDR", "fd01::1", False),
        ("GLOO_SOCKET_IFNAME", "lo,eth0", False),
        ("NCCL_SOCKET_IFNAME", "^lo", True),
        ("NCCL_COMM_ID", "10.1.0.1:1234", True),
        ("NCCL_RAS_ADDR", "0.0.0.0:1234", True),
    ],
)
def test_a_variable_that_leads_beyond_loopback_is_refused_by_name(name, value, needs_gpu):
    asked = RankNetwork(VARIABLES | {name: value})
    if needs_gpu:
        asked.require_loopback(is_gpu=False)
    with pytest.raises(InputError, match=f"^{name} is .*insecure=true"):
        asked.require_loopback(needs_gpu)


def test_a_port_that_is_taken_is_refused_at_once():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="a free port"):
        RankNetwork(VARIABLES | {"MASTER_PORT": str(taken.getsockname()[1])}).listen(deadline=0)


@pytest.mark.slow
def test_a_rank_refuses_sizes_and_bytes_that_no_rank_sends(commands):
    pickled = "cos\nmkdir\n(Vunpickled\ntR."
    faults = [1 << 50, -1, {"text": pickled, "status": 0}, {"text": "\x1b[2J" + "x" * 10**4, "status": 256}]
    cases = json.dumps([VARIABLES | {"MASTER_PORT": str(free_port()), "fault": one} for one in faults])
    first, _ = (commands.python("-m", "meetings", rank, cases) for rank in range(2))
    statuses, messages = zip(*findings(first.ends_with(0).out), strict=True)
    assert statuses == (1, 1, 1, 255)
    assert messages[0].startswith(f"Rank 1 offers {1 << 50:,} bytes, but rank 0 takes at most")
    assert messages[1].startswith("Rank 1 offers -1 bytes")
    assert messages[2].startswith("Rank 1 sent something other than arrays")
    assert messages[3] == "Rank 1 stopped: [2J" + "x" * 3996
    assert not Path("unpickled").exists()
