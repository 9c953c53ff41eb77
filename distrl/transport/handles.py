"""What the kernel knows of one of ZeroMQ's connections, which ZeroMQ itself does not pass on."""

import os
import socket
import struct
import sys

_BYTES_RECEIVED = slice(128, 136)  # in Linux's `struct tcp_info`
_CREDENTIALS = struct.Struct("iII")  # its `struct ucred`: process, user and group


def open_handle(descriptor: int) -> socket.socket:
    """A connection that failed at once may be closed by now, and its number be another file's."""
    copy = socket.dup(descriptor)
    try:
        return socket.socket(fileno=copy)
    except OSError:
        socket.close(copy)
        raise


def bytes_received(handle: socket.socket) -> int:
    """Over TCP, whether ZeroMQ has read them or not. Always 0 except on Linux."""
    if sys.platform != "linux":
        return 0
    info = handle.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.stop)
    return int.from_bytes(info[_BYTES_RECEIVED], sys.byteorder)


def is_own_users(handle: socket.socket) -> bool:
    """Whether the other end of a Unix socket on Linux belongs to the user of this process."""
    credentials = handle.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())
