"""What both ends do with a ZeroMQ socket: its options, its frames, and what the kernel knows of it."""

import os
import socket
import struct
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import zmq

Socket = zmq.Socket[Any]

HANDSHAKE_FAILURES = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
PIECE_BYTES = 1 << 20
SILENCE_SECONDS = 15
# ZeroMQ's own thread answers these, so a long update or a slow environment is never taken for a death.
_HEARTBEAT_MS = 1000
_CURVE_OVERHEAD_BYTES = 64
_ZERO_COPY_RECV = 10  # from ZeroMQ's headers; pyzmq has no name for it
# pyzmq's multipart calls spend more on these enums than on moving a small frame.
_EVENTS, _POLLIN, _NOBLOCK, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK), int(zmq.SNDMORE)
_BYTES_RECEIVED = slice(128, 136)  # in Linux's `struct tcp_info`
_CREDENTIALS = struct.Struct("iII")  # its `struct ucred`: process, user and group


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


def split_frames(frames: Sequence[Any]) -> list[Any]:
    """With keys, a large frame travels in pieces. A full piece is continued by the next, which may be empty.

    ZeroMQ has one limit on the size of a frame, and it applies to the handshake too. With pieces that limit
    can be small, however large a run's arrays are.
    """
    return [
        frame if len(frame) < PIECE_BYTES else memoryview(frame)[start : start + PIECE_BYTES]
        for frame in frames
        for start in range(0, len(frame) + 1, PIECE_BYTES)
    ]


def join_pieces(pieces: Sequence[memoryview]) -> list[memoryview]:
    frames, first = [], 0
    for end, piece in enumerate(pieces, 1):
        if len(piece) != PIECE_BYTES or end == len(pieces):
            parts, first = [one for one in pieces[first:end] if one] or [piece], end
            # NumPy copies without the GIL.
            frames.append(parts[0] if len(parts) == 1 else np.concatenate(parts).data)
    return frames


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


def peer_is_same_user(handle: socket.socket) -> bool:
    """Whether the other end of a Unix socket on Linux belongs to the user of this process."""
    credentials = handle.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())
