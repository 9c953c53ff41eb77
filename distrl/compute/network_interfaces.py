"""The network interface that has an address, on Linux. Python's library does not tell."""

import ctypes
import socket
from ipaddress import ip_address

_SPANS = {socket.AF_INET.value: (4, 8), socket.AF_INET6.value: (8, 24)}  # of the address in a sockaddr


class _Entry(ctypes.Structure):
    """The start of `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def interface_with(address: str) -> str:
    libc, first, wanted = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p(), ip_address(address).packed
    if libc.getifaddrs(ctypes.byref(first)):
        raise OSError(ctypes.get_errno(), "cannot list the network interfaces")
    try:
        at = first.value
        while at:
            entry = _Entry.from_address(at)
            span = entry.address and _SPANS.get(ctypes.c_ushort.from_address(entry.address).value)
            if span and ctypes.string_at(entry.address, span[1])[span[0] :] == wanted:
                return str(entry.name.decode())
            at = entry.next
    finally:
        libc.freeifaddrs(first)
    raise OSError(f"no network interface has the address {address}")
