"""Starts learner ranks with torchrun's variables, but all on loopback, and reads what they have stored."""

import os
import socket
import sys
from unittest import mock

import numpy as np
import psutil
from safetensors.numpy import load_file
from torch import distributed

from distrl.checkpoint.directory import RunDirectory
from distrl.checkpoint.file import share_states
from distrl.replay.blocks import block_numbers
from distrl.replay.buffer import STEP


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


def transitions(blocks):
    """Each step as the bytes of its observation, its reward and the next observation, and how that ends."""
    rows = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    place = {row: index for index, row in enumerate(rows["row"].tolist())}
    steps = [(n, place[rows["next"][n]]) for n in np.flatnonzero(rows["kind"] == STEP)]
    assert all(rows["previous"][after] == rows["row"][n] < rows["row"][after] for n, after in steps)
    return [
        (bytes(rows["obs"][n]), rows["reward"][n], bytes(rows["obs"][after]), max(rows["kind"][after], 2))
        for n, after in steps
    ]


def stored_transitions(run_dir):
    """By rank. The files must be those of the checkpoint's ranks and no others."""
    directory, found = RunDirectory(run_dir), []
    shares, paths = share_states(directory.latest().learning), list(directory.path.glob("replay/*"))
    for share, files in zip(shares, directory.replay_shares(len(shares)), strict=True):
        found.append(list(files.read(block_numbers(*share["counts"][:2], load_file(paths[0])))))
    assert sum(map(len, found)) == len(paths)
    return list(map(transitions, found))


def listeners(pid):
    """The TCP addresses, as (host, port), on which a process of this network listens."""
    return [one.laddr for one in psutil.Process(pid).net_connections("tcp") if one.status == "LISTEN"]
