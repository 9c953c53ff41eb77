"""`python -m other_user ACT ARGUMENTS`, as root: acts as another user, and prints what came of it."""

import contextlib
import encodings.idna  # noqa: F401 (that user may be unable to read Python's library)
import http.client
import os
import socket
import sys
from contextlib import closing

import pytest
from commands import PATIENCE
from raw_peer import greeting, message, read_message, ready

from distrl.transport.messages import Hello, Welcome
from distrl.transport.wire import decode, encode

needs_root = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="only root on Linux can act as a second user"
)
_NOBODY = 65534


def as_other_user(commands, *arguments):
    return commands.python("-m", "other_user", *arguments).ends_with(0).out.strip()


def join(address):
    """The kind of the first message, as a peer that checks nothing itself."""
    is_local = address.startswith("ipc://@")
    host, _, port = address.removeprefix("tcp://").partition(":")
    with socket.socket(socket.AF_UNIX if is_local else socket.AF_INET) as connection:
        connection.settimeout(PATIENCE)
        connection.connect(address.replace("ipc://@", "\0") if is_local else (host, int(port)))
        with contextlib.suppress(ConnectionError), connection.makefile("rb") as stream:
            connection.sendall(greeting() + ready())
            stream.read(int.from_bytes(stream.read(66)[65:]))  # its greeting and READY
            connection.sendall(message(encode(Hello("stranger").to_message())))
            if frames := read_message(stream):
                return decode(frames).kind
    return "nothing"


def impersonate(address):
    """Welcomes whoever connects, until it is killed."""
    with socket.create_server(address.replace("ipc://@", "\0"), family=socket.AF_UNIX) as listener:
        print("listening", flush=True)
        while True:
            with listener.accept()[0] as connection, contextlib.suppress(ConnectionError):
                welcome = message(encode(Welcome({}, {}, 0, 0, 0).to_message()))
                connection.sendall(greeting() + ready(b"ROUTER"))
                connection.recv(66, socket.MSG_WAITALL)
                connection.sendall(welcome)
                while connection.recv(4096):
                    pass


def read(*paths):
    """Those that can be opened."""
    opened = []
    for path in paths:
        with contextlib.suppress(PermissionError), open(path, "rb"):
            opened.append(path)
    return " ".join(opened)


def get(host_and_port):
    with closing(http.client.HTTPConnection(host_and_port, timeout=PATIENCE)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().status


if __name__ == "__main__":
    os.setgroups([])
    os.setgid(_NOBODY)
    os.setuid(_NOBODY)
    print(globals()[sys.argv[1]](*sys.argv[2:]))
