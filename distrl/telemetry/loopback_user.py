"""Which user is at the other end of a TCP connection within one Linux machine."""

import contextlib
import socket
import struct
from typing import Any

_ESTABLISHED = "01"  # a socket that its process has closed is listed as root's
_TABLES = {
    socket.AF_INET: [("tcp", socket.AF_INET, ""), ("tcp6", socket.AF_INET6, "::ffff:")],
    socket.AF_INET6: [("tcp6", socket.AF_INET6, "")],
}


def peer_user(connection: socket.socket) -> int | None:
    """An IPv6 socket, as Java's are, may also connect to an IPv4 address."""
    ends = connection.getpeername(), connection.getsockname()
    for name, family, prefix in _TABLES[connection.family]:
        wanted = [*(_as_listed(family, (prefix + end[0], end[1])) for end in ends), _ESTABLISHED]
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{name}") as table:  # IPv6 may be off
            for fields in map(str.split, table):
                if fields[1:4] == wanted:
                    return int(fields[7])
    return None


def _as_listed(family: int, address: Any) -> str:
    words = struct.iter_unpack("=I", socket.inet_pton(family, address[0]))
    return "".join(f"{word:08X}" for (word,) in words) + f":{address[1]:04X}"
