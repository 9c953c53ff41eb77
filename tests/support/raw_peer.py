"""ZeroMQ's wire format (RFC 23) on plain sockets, for what its library would never send."""

import contextlib
import socket
import struct

from commands import PATIENCE

MORE, COMMAND = 1, 4


def greeting(mechanism=b"NULL"):
    return b"\xff" + bytes(8) + b"\x7f\x03\x00" + mechanism.ljust(52, b"\0")


def frame_start(size, flags=0):
    return bytes([flags, size]) if size < 256 else bytes([flags | 2]) + struct.pack(">Q", size)


def frame(body, flags=0):
    return frame_start(len(body), flags) + bytes(body)


def message(frames):
    return b"".join(frame(one, MORE * (index < len(frames))) for index, one in enumerate(frames, 1))


def ready(kind=b"DEALER", identity=b""):
    properties = {b"Socket-Type": kind, b"Identity": identity}
    parts = (
        bytes([len(name)]) + name + struct.pack(">I", len(one)) + one for name, one in properties.items()
    )
    return frame(b"\x05READY" + b"".join(parts), COMMAND)


def read_message(stream):
    """Passes over commands. None at the end of the connection."""
    frames = []
    while start := stream.read(2):
        size = int.from_bytes(start[1:] + stream.read(7 * bool(start[0] & 2)))
        body = stream.read(size)
        if not start[0] & COMMAND:
            frames.append(body)
            if not start[0] & MORE:
                return frames
    return None


def dial(address, opening=None):
    """Without keys, and unless `opening` is given, the connection can then carry messages."""
    connection = socket.create_connection(address, PATIENCE)
    connection.sendall(opening or greeting() + ready())
    if not opening:  # ZeroMQ hangs up on a message that comes before its own READY
        start = connection.recv(66, socket.MSG_PEEK)
        while 0 < len(start) < 66:
            start = connection.recv(66, socket.MSG_PEEK)
        connection.recv(66 + start[65], socket.MSG_WAITALL)
    return connection


def flood(connection, data, most_bytes):
    """Sends `data` over and over. Returns how much went out before the other end hung up."""
    sent = 0
    with contextlib.suppress(ConnectionError):
        while sent < most_bytes:
            connection.sendall(data)
            sent += len(data)
    return sent
