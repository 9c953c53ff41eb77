"""Starts learner ranks with the variables that torchrun gives them, but all on loopback."""

import os
import socket
import sys
from unittest import mock

import psutil
from torch import distributed


def start_ranks(commands, *arguments):
    """One for each tuple of arguments to Python. Their store lasts as long as they are referred to."""
    listener = socket.create_server(("127.0.0.1", 0))  # left to itself, a store listens on every address
    port, size = listener.getsockname()[1], len(arguments)
    store = distributed.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    processes = []
    for rank, own in enumerate(arguments):
        variables = shared | {"RANK": rank, "LOCAL_RANK": rank}
        with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}):
            processes.append(commands.python(*own))
        processes[-1].store = store
    return processes


def listeners(pid):
    """The TCP addresses, as (host, port), on which a process of this network listens."""
    return [one.laddr for one in psutil.Process(pid).net_connections("tcp") if one.status == "LISTEN"]
