"""Processes started as a container runtime would: with their own address, files, user and process 1."""

import contextlib
import ctypes
import http.client
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

from commands import PATIENCE
from programs import program

_SUBNET = "192.0.2"  # reserved for examples
_CLONE_NEWNET = 0x40000000


class Node:
    """Its network belongs to one thread, has no way out, and ends with it."""

    def __init__(self, directory, image):
        self.directory, self.image, self.containers = directory, image, []
        self._ip, self._thread = program("ip"), ThreadPoolExecutor(1)
        assert self.inside(ctypes.CDLL(None).unshare, _CLONE_NEWNET) == 0
        self._wire(["link add switch up type bridge", f"address add {_SUBNET}.1/24 dev switch"])

    def inside(self, function, *arguments, **keywords):
        return self._thread.submit(function, *arguments, **keywords).result()

    def start(self, hostname, command, mounts, environment, user, read_only):
        """`mounts` holds (source, target, is read-only)."""
        number = len(self.containers) + 2
        container = Container(self, hostname, f"{_SUBNET}.{number}", {to: at for at, to, _ in mounts})
        (told, tell), (wait, go) = os.pipe(), os.pipe()
        uid, gid = user.split(":")
        words = [*self.image.sandbox(), "--as-pid-1", "--hostname", hostname, "--info-fd", tell]
        for source, target, is_fixed in [*mounts, (container.hosts, "/etc/hosts", True)]:
            self.image.path(target).parent.mkdir(parents=True, exist_ok=True)  # for all, as engines do
            words += ["--ro-bind" if is_fixed else "--bind", source, target]
        words += ["--block-fd", wait, *(["--remount-ro", "/"] if read_only else [])]
        words += [
            "setpriv",
            "--reuid",
            uid,
            "--regid",
            gid,
            "--clear-groups",
            "--pdeathsig",
            "keep",
            *command,
        ]
        with container.log_file.open("w") as log:
            container.process = self.inside(
                subprocess.Popen,
                list(map(str, words)),
                env={"HOME": self._home(uid)} | self.image.environment | environment,
                stdout=log,
                stderr=log,
                pass_fds=(tell, wait),
            )
        self.containers.append(container)
        os.close(tell)
        os.close(wait)
        with open(told) as info, open(go, "w"):
            container.pid = json.load(info)["child-pid"]
            self._wire(
                [f"link add to{number} master switch up type veth peer name eth0 netns {container.pid}"]
            )
            own_end = [f"address add {container.address}/24 dev eth0", "link set eth0 up"]
            self._wire(own_end, program("nsenter"), f"--target={container.pid}", "--net")
        return container

    def publish(self, names):
        """In place of DNS. `names` gives each name's address."""
        for container in self.containers:
            container.resolve(names)

    def close(self):
        for container in self.containers:
            container.signal(signal.SIGKILL)
            container.process.wait()
            print(f"{container.hostname} ended with {container.status}:\n{container.log}")
        self._thread.shutdown()

    def _home(self, uid):
        users = (line.split(":") for line in self.image.path("/etc/passwd").read_text().splitlines())
        return next((fields[5] for fields in users if fields[2] == uid), "/")

    def _wire(self, lines, *entering):
        command = [*entering, self._ip, "-batch", "-"]
        self.inside(subprocess.run, command, input="\n".join(lines), text=True, check=True)


class Container:
    def __init__(self, node, hostname, address, mounts):
        self._node, self.hostname, self.address, self.mounts = node, hostname, address, mounts
        self.hosts, self.log_file = (node.directory / f"{address}.{kind}" for kind in ("hosts", "log"))
        self.process = self.pid = None
        self.hosts.touch(0o644)
        self.resolve({})

    @property
    def log(self):
        return self.log_file.read_text()

    @property
    def status(self):
        return self.process.poll()

    def ends_with(self, status):
        assert self.process.wait(PATIENCE) == status, self.log
        return self

    def signal(self, number):
        if self.status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def resolve(self, names):
        names = names | {"localhost": "127.0.0.1", self.hostname: self.address}
        with self.hosts.open("r+") as file:  # in place and of one length, so that it is never seen empty
            file.write("".join(f"{address} {name}\n" for name, address in names.items()).ljust(1000))

    def get(self, port, path):
        """The body of a 200 answer, else None."""
        return self._node.inside(self._get, port, path)

    def metric(self, port, name):
        lines = (self.get(port, "/metrics") or "").splitlines()
        return next((float(line.split()[1]) for line in lines if line.startswith(f"{name} ")), 0)

    def _get(self, port, path):
        with contextlib.closing(http.client.HTTPConnection(self.address, port, timeout=10)) as connection:
            try:
                connection.request("GET", path)
                response = connection.getresponse()
                return response.read().decode() if response.status == 200 else None
            except (OSError, http.client.HTTPException):
                return None
