"""The socket options that both ends share."""

from collections.abc import Sequence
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
_ZERO_COPY_RECV = 10  # from ZeroMQ's headers; pyzmq has no name for it
# pyzmq's multipart calls spend more on these enums than on moving a small frame.
_EVENTS, _POLLIN, _NOBLOCK, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK), int(zmq.SNDMORE)


def open_context() -> "zmq.Context[Any]":
    context: zmq.Context[Any] = zmq.Context()
    context.set(_ZERO_COPY_RECV, 0)  # or a frame of 34 bytes could hold on to a whole buffer of 8 KiB
    return context


def open_socket(context: "zmq.Context[Any]", kind: int, is_ipv6: bool, frame_limit: int) -> Socket:
    """ZeroMQ closes a connection on reading the length of a frame that is over the limit."""
    socket: Socket = context.socket(kind)
    socket.heartbeat_ivl = _HEARTBEAT_MS
    socket.heartbeat_timeout = socket.handshake_ivl = SILENCE_SECONDS * 1000
    socket.maxmsgsize = frame_limit + _CURVE_OVERHEAD_BYTES
    socket.ipv6 = is_ipv6
    socket.linger = 0
    return socket


def receive_frames(socket: Socket, most: int) -> list[zmq.Frame] | None:
    """Those of a message that has already arrived. Any beyond `most` are dropped."""
    if not socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
        return None
    frames = [frame := socket.recv(copy=False)]
    while frame.more:
        frame = socket.recv(copy=False)
        if len(frames) < most:
            frames.append(frame)
    return frames


def send_frames(socket: Socket, frames: Sequence[Any]) -> None:
    """Never blocks, and copies only small frames."""
    for frame in frames[:-1]:
        socket.send(frame, _NOBLOCK | _MORE, len(frame) < zmq.COPY_THRESHOLD)
    socket.send(frames[-1], _NOBLOCK, len(frames[-1]) < zmq.COPY_THRESHOLD)
