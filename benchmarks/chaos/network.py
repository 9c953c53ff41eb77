"""Hosts on one switch. Each is a namespace without a name, which the kernel removes with its last process."""

import contextlib
import ctypes
import ipaddress
import os
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

LEARNER_NAME = "learner.test"
_SUBNET = ipaddress.ip_network("198.18.0.0/16")  # reserved for benchmarks
_PACKAGES = {"iproute2": ("ip", "tc", "ss"), "util-linux": ("unshare", "nsenter", "setpriv", "mount")}
_CLONE_NEWNET = 0x40000000
_LIBC = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None


class Unsupported(Exception):
    """This machine cannot make the hosts."""


def require_support() -> None:
    if sys.platform != "linux" or os.geteuid() != 0:
        raise Unsupported("The faults need network namespaces. Run this on Linux, as root.")
    for package, programs in _PACKAGES.items():
        for program in programs:
            if not _find(program):
                raise Unsupported(f"The faults need `{program}`. Install {package}.")
    with contextlib.closing(Host()) as trial:
        trial.run("ip link add name near type veth peer name far")
        trial.run("ip link add name switch type bridge")
        trial.run("tc qdisc add dev near root tbf rate 1mbit burst 4k latency 1s")


def _find(program: str) -> str:
    return shutil.which(program, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin") or ""


class Host:
    """A network and a table of mounts of its own. Whatever runs here ends with this program."""

    def __init__(self) -> None:
        self._holder = subprocess.Popen(
            [_find("unshare"), "--net", "--mount", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.pid = self._holder.pid
        # Until the line comes, the process may still be in the machine's own namespaces.
        if self._holder.stdout and (line := self._holder.stdout.readline()) != b"\n":
            self.close()
            raise Unsupported(f"Cannot make a namespace ({line.decode().strip()}). It takes CAP_SYS_ADMIN.")

    def run(self, words: str, *more: str | Path) -> str:
        program, *arguments = words.split()
        command = self._inside([_find(program), *arguments, *map(str, more)])
        done = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
        if done.returncode:
            raise Unsupported(f"`{words}` failed in a namespace: {done.stderr.strip()}")
        return done.stdout

    def start(self, command: Sequence[str], log: Path) -> "subprocess.Popen[bytes]":
        with log.open("ab") as file:
            return subprocess.Popen(
                self._inside(command),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def view(self, path: Path) -> Path:
        """Where this program finds what the host has at `path`."""
        return Path(f"/proc/{self.pid}/root{path}")

    def listener(self, port: int) -> int | None:
        """The id of the process that listens on a port."""
        found = re.search(r"pid=(\d+)", self.run(f"ss --listening --tcp --processes sport = :{port}"))
        return int(found[1]) if found else None

    def socket(self) -> socket.socket:
        """A socket stays in the network that it was made in."""
        with open("/proc/self/ns/net") as home, open(f"/proc/{self.pid}/ns/net") as there:
            _enter(there.fileno())
            try:
                return socket.socket()
            finally:
                _enter(home.fileno())

    def close(self) -> None:
        self._holder.communicate()

    def _inside(self, command: Sequence[str]) -> list[str]:
        enter = _find("nsenter"), f"--target={self.pid}", "--net", "--mount", "--wd"
        return [*enter, _find("setpriv"), "--pdeathsig=KILL", *command]


def _enter(namespace: int) -> None:
    if not _LIBC or _LIBC.setns(namespace, _CLONE_NEWNET):  # `os.setns` came with Python 3.12
        raise OSError(ctypes.get_errno(), "setns failed")


class Network:
    """Joins hosts to each other and to nothing else. The switch has a port of each host's name."""

    def __init__(self, names: Sequence[str], directory: Path, resources: contextlib.ExitStack) -> None:
        self._hosts_file, name_sources = directory / "hosts", directory / "nsswitch.conf"
        self._addresses = _SUBNET.hosts()
        self._switch = resources.enter_context(contextlib.closing(Host()))
        self._switch.run("ip link add name switch up type bridge")
        self.hosts = {name: resources.enter_context(contextlib.closing(Host())) for name in names}
        self._hosts_file.touch()
        name_sources.write_text("hosts: files\n")  # so that no name server is ever asked
        for name, host in self.hosts.items():
            self._switch.run(f"ip link add name {name} up type veth peer name eth0 netns {host.pid}")
            self._plug_in(name)
            for file in (self._hosts_file, name_sources):
                host.run("mount --bind", file, Path("/etc", file.name))
            host.run("ip link set dev lo up")
            host.run("ip link set dev eth0 up")
            self.renumber(name)

    def renumber(self, name: str) -> None:
        address = next(self._addresses)
        self.hosts[name].run("ip address flush dev eth0")
        self.hosts[name].run(f"ip address add {address}/{_SUBNET.prefixlen} dev eth0")
        if name == "learner":
            self._hosts_file.write_text(f"127.0.0.1 localhost\n{address} {LEARNER_NAME}\n")

    @contextlib.contextmanager
    def cut(self, name: str) -> Iterator[None]:
        """The packets vanish in the switch, so neither end sees an error or a link that is down."""
        self._switch.run(f"ip link set dev {name} nomaster")
        try:
            yield
        finally:
            self._plug_in(name)

    @contextlib.contextmanager
    def slowed(self, name: str, kilobits: int) -> Iterator[None]:
        ends = (self._switch, name), (self.hosts[name], "eth0")
        for host, device in ends:
            host.run(f"tc qdisc add dev {device} root tbf rate {kilobits}kbit burst 4k latency 1s")
        try:
            yield
        finally:
            for host, device in ends:
                host.run(f"tc qdisc delete dev {device} root")

    def _plug_in(self, name: str) -> None:
        self._switch.run(f"ip link set dev {name} master switch")
