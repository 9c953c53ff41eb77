"""Which user is at the other end of a TCP connection within one Linux machine."""

import socket
import struct
from typing import Any

_ESTABLISHED = "01"  # a socket that its process has closed is listed as root's


def peer_user(connection: socket.socket) -> int | None:
    ends = [
        _as_listed(connection.family, end) for end in (connection.getpeername(), connection.getsockname())
    ]
    with open("/proc/net/tcp6" if connection.family == socket.AF_INET6 else "/proc/net/tcp") as table:
        for fields in map(str.split, table):
            if fields[1:4] == [*ends, _ESTABLISHED]:
                return int(fields[7])
    return None


def _as_listed(family: int, address: Any) -> str:
    words = struct.iter_unpack("=I", socket.inet_pton(family, address[0]))
    return "".join(f"{word:08X}" for (word,) in words) + f":{address[1]:04X}"
