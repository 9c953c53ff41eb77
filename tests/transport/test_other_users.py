"""What a plain `train` opens to the other users of its machine."""

import base64
import json
import os
import re
import secrets
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from commands import rows, wait_until
from other_user import as_other_user, join, needs_root

from distrl.core.errors import RunError
from distrl.transport import server as server_module
from distrl.transport.address import Address
from distrl.transport.dialer import Dialer
from distrl.transport.keys import ActorKeys, ThrowawayKeys
from distrl.transport.listener import Limits, Listener
from distrl.transport.server import Server

RUN = "train", "env=CartPole-v1", "run_dir=run", "compile=eager", "steps=1e9", "actors=1"
WITHOUT_LOCAL_SOCKETS = """
import runpy, distrl.transport.address, distrl.transport.keys
distrl.transport.address.HAS_LOCAL_SOCKETS = False
def telling(make=distrl.transport.keys._new_secret):
    print((secret := make()).hex(), file=open("secrets", "a"), flush=True)
    return secret
distrl.transport.keys._new_secret = telling
runpy.run_module("distrl", run_name="__main__")
"""


def training_actor(train):
    """Its process, and the address that any user can read on its command line."""
    wait_until(lambda: any(row["env_steps"] for row in rows("run")) or train.poll() is not None)
    assert train.poll() is None, train.err
    (actor,) = (
        one for one in psutil.Process(train.pid).children() if "distrl.actor.process" in one.cmdline()
    )
    return actor, json.loads(actor.cmdline()[-1])[0][0]


@pytest.mark.slow
@needs_root
def test_another_user_gets_no_welcome_no_shared_memory_and_no_metrics(commands):
    train = commands.start(*RUN)
    actor, address = training_actor(train)
    assert as_other_user(commands, "join", address) == "nothing"
    assert join(address) == "welcome"

    memories = [
        str(path)
        for pid in (train.pid, actor.pid)
        for path in Path(f"/proc/{pid}/map_files").iterdir()
        if "memfd:distrl" in os.path.realpath(path)
    ]
    files = [str(one) for one in Path(f"/proc/{train.pid}/fd").iterdir() if "memfd" in os.path.realpath(one)]
    public = f"/proc/{actor.pid}/cmdline"
    assert memories and files
    assert as_other_user(commands, "read", public, *memories, *files) == public

    metrics = re.search("metrics at http://([^/]+)", train.err)[1]
    assert as_other_user(commands, "get", metrics) == "403"
    listening = [one for pid in (train.pid, actor.pid) for one in psutil.Process(pid).net_connections("inet")]
    assert {f"{one.laddr.ip}:{one.laddr.port}" for one in listening} == {metrics}


@needs_root
def test_an_actor_does_not_work_for_another_user_who_took_its_sockets_name(commands):
    address = Address(f"@distrl-{secrets.token_hex(8)}", 0)
    impostor = commands.python("-m", "other_user", "impersonate", address)
    wait_until(lambda: "listening" in impostor.out)

    def obstacle():
        with pytest.raises(RunError, match="No learner") as raised:
            Dialer(address, None, 0.5).join("test")
        return str(raised.value)

    wait_until(lambda: "another user listens there" in obstacle())


@pytest.mark.slow
def test_without_local_sockets_only_its_own_actors_join_and_no_key_is_on_show(commands, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")  # or the command would start itself anew
    train = commands.python("-c", WITHOUT_LOCAL_SOCKETS, *RUN)
    actor, address = training_actor(train)
    assert address.startswith("tcp://127.0.0.1:")
    assert join(address) == "nothing"

    keys = list(map(bytes.fromhex, Path("secrets").read_text().split()))
    files = [path.read_bytes() for path in Path("run").glob("*") if path.suffix in (".yaml", ".jsonl")]
    shown = b"".join([repr([actor.cmdline(), actor.environ(), train.err]).encode(), *files])
    assert len(keys) == 2
    assert not any(form in shown for key in keys for form in (key, key.hex().encode(), base64.b64encode(key)))

    actor.kill()
    wait_until(lambda: any(row["actor_restarts"] and row["actors_connected"] for row in rows("run")))


def test_throwaway_keys_fit_only_the_learner_that_made_them(monkeypatch):
    monkeypatch.setattr(server_module, "HAS_LOCAL_SOCKETS", False)
    with closing(Server(None, has_private_socket=True)) as server:
        address, keys = server.private_address, ActorKeys.read(server.private_keys)
        guessed = ActorKeys.read(ThrowawayKeys().for_actors[:32] + keys.learner)
        wait_until(lambda: is_turned_away(address, guessed) and server.refusals[0])
        assert not list(server.receive())
    for impostors in (None, ThrowawayKeys()):
        with closing(Listener(address, impostors, Limits())) as impostor:
            wait_until(lambda: is_turned_away(address, keys, "is not a learner"))
            assert not list(impostor.receive())


def is_turned_away(address, keys, obstacle=""):
    with pytest.raises(RunError, match="No learner") as raised:
        Dialer(address, keys, 0.2).join("test")
    return obstacle in str(raised.value)
