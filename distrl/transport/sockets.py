"""The socket options that both ends share."""

from typing import Any

import zmq

Socket = zmq.Socket[Any]

HANDSHAKE_FAILURES = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
SILENCE_SECONDS = 15
# ZeroMQ's own thread answers these, so a long update or a slow environment is never taken for a death.
_HEARTBEAT_MS = 1000
_CURVE_OVERHEAD_BYTES = 64


def open_socket(context: "zmq.Context[Any]", kind: int, is_ipv6: bool, frame_limit: int) -> Socket:
    socket: Socket = context.socket(kind)
    socket.heartbeat_ivl = _HEARTBEAT_MS
    socket.heartbeat_timeout = socket.handshake_ivl = SILENCE_SECONDS * 1000
    socket.maxmsgsize = frame_limit + _CURVE_OVERHEAD_BYTES
    socket.ipv6 = is_ipv6
    socket.linger = 0
    return socket


def receive_waiting(socket: Socket) -> list[memoryview] | None:
    """The frames of a message that has already arrived."""
    try:
        return [frame.buffer for frame in socket.recv_multipart(zmq.NOBLOCK, copy=False)]
    except zmq.Again:
        return None
