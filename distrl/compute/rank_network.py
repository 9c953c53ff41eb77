"""Where learner ranks listen and connect, by their launcher's variables, and whether that is safe."""

import contextlib
import errno
import logging
import os
import socket
import time
from collections.abc import Callable, Mapping
from ipaddress import ip_address
from pathlib import Path
from typing import TypeVar

import psutil

from distrl.core.errors import InputError

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_LOOPBACK_INTERFACES = {"lo", "lo0"}
_NCCL_ADDRESSES = ("NCCL_COMM_ID", "NCCL_RAS_ADDR")  # NCCL listens on these, whatever its interface
_CONNECT_SECONDS, _RETRY_SECONDS = 5.0, 0.2


class RankNetwork:
    """torch can neither authenticate nor encrypt the store or the links, so only loopback is safe."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables
        self.host, self.port = variables["MASTER_ADDR"].strip("[]"), int(variables["MASTER_PORT"])
        self.is_launchers_store = variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self.gloo_interfaces = [name for name in variables.get("GLOO_SOCKET_IFNAME", "").split(",") if name]
        is_one_host = variables.get("LOCAL_WORLD_SIZE") == variables["WORLD_SIZE"]
        if self.host == "localhost" or (is_one_host and not _is_loopback(self.host)):
            self.host = "127.0.0.1"
        # torchrun's store is open on every interface, but it makes a private directory for each start.
        errors = variables.get("TORCHELASTIC_ERROR_FILE")  # DIRECTORY/LOCAL_RANK/error.json
        self.store_file = Path(errors).parents[1] / "distrl-store" if errors and is_one_host else None

    def require_loopback(self, is_gpu: bool) -> None:
        """No name is looked up: one that leads to loopback now may lead elsewhere when a rank connects."""
        if not _is_loopback(self.host):
            raise _refusal(f"MASTER_ADDR is {self.host}", "On one host, set it to 127.0.0.1")
        if self.is_launchers_store and "TORCHELASTIC_RUN_ID" in self._variables and not self.store_file:
            raise _refusal(
                f"torchrun listens on port {self.port} of every interface",
                "On one host, start all ranks with one torchrun, and let it keep its log directory",
            )
        beyond = {"GLOO_SOCKET_IFNAME": not _LOOPBACK_INTERFACES.issuperset(self.gloo_interfaces)}
        if is_gpu:
            beyond["NCCL_SOCKET_IFNAME"] = self._variables.get("NCCL_SOCKET_IFNAME") not in ("lo", "=lo")
            beyond |= dict.fromkeys(_NCCL_ADDRESSES, True)
        for name, is_beyond in beyond.items():
            if is_beyond and self._variables.get(name):
                raise _refusal(f"{name} is {self._variables[name]}", "On one host, unset it")

    def listen(self, deadline: float) -> socket.socket:
        """The socket for rank 0's store. One that the store made itself would listen on every interface."""

        def attempt() -> socket.socket:
            *others, last = self._addresses()
            for address in others:
                with contextlib.suppress(OSError):
                    return self._bound(address)
            return self._bound(last)

        return self._retry(attempt, deadline)

    def find_store(self, deadline: float) -> tuple[str, str]:
        """Waits for the store. Returns its address, and this host's own address on that connection."""

        def attempt() -> tuple[str, str]:
            self._addresses()  # refuses a name that leads only to loopback
            with socket.create_connection((self.host, self.port), _CONNECT_SECONDS) as probe:
                return probe.getpeername()[0], probe.getsockname()[0]

        return self._retry(attempt, deadline)

    def nccl_variables(self, address: str, insecure: bool) -> dict[str, str]:
        """NCCL takes no address, only an interface. Without the "=", that is any whose name begins so."""
        if not insecure:  # InfiniBand and plugins have listeners of their own
            return {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_NET": "Socket"}
        if self._variables.get("NCCL_SOCKET_IFNAME"):
            return {}
        family = self._variables.get("NCCL_SOCKET_FAMILY") or _family(address).name
        return {"NCCL_SOCKET_IFNAME": f"={interface_with(address)}", "NCCL_SOCKET_FAMILY": family}

    def _addresses(self) -> list[str]:
        if _is_loopback(self.host):
            return [self.host]
        found = [str(one[4][0]) for one in socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)]
        if usable := [one for one in found if not (_is_loopback(one) or ip_address(one).is_unspecified)]:
            return usable
        raise InputError(
            f"MASTER_ADDR is {self.host}, which here means {found[0]}, where no other host finds rank 0. Set "
            "it to an address of rank 0's host, or to 127.0.0.1 if all ranks are on this one."
        )

    def _bound(self, address: str) -> socket.socket:
        try:
            return socket.create_server((address, self.port), family=_family(address))
        except OSError as error:
            if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT) and address != self.host:
                raise  # the name may still lead to the pod that this one replaces
            raise InputError(
                f"Rank 0 cannot listen on port {self.port} of {address} (MASTER_ADDR): "
                f"{os.strerror(error.errno or 0)}. Set MASTER_ADDR to an address of this host, and "
                "MASTER_PORT to a free port."
            ) from None

    def _retry(self, attempt: Callable[[], Result], deadline: float) -> Result:
        """Until the deadline, since a pod gets its DNS name some time after it has started."""
        reasons: set[str] = set()
        while True:
            try:
                return attempt()
            except OSError as error:
                if time.monotonic() > deadline:
                    raise
                if not isinstance(error, ConnectionRefusedError) and str(error) not in reasons:
                    log.info("Waiting for MASTER_ADDR=%s to lead to rank 0: %s", self.host, error)
                    reasons.add(str(error))
            time.sleep(_RETRY_SECONDS)


def interface_with(address: str) -> str:
    wanted = ip_address("127.0.0.1" if _is_loopback(address) else address).packed
    for name, entries in psutil.net_if_addrs().items():
        if any(
            one.family in (socket.AF_INET, socket.AF_INET6) and ip_address(one.address).packed == wanted
            for one in entries
        ):
            return str(name)
    raise OSError(f"no network interface has the address {address}")


def _refusal(exposure: str, remedy: str) -> InputError:
    return InputError(
        f"{exposure}, so other hosts could join the learner ranks or read their traffic, which keys do not "
        f"cover. {remedy}. On a network that you trust, set insecure=true for every rank."
    )


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return False
