"""The run's processes, started and watched as an operator would: by commands, scrapes and files."""

import asyncio
import base64
import contextlib
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors.numpy
import yaml

from benchmarks.chaos.network import LEARNER_NAME, Network
from benchmarks.chaos.record import Figures, Footprint, Life, Record, Scrape
from benchmarks.chaos.schedule import HOSTS, STEADY, VICTIMS
from benchmarks.process import DISTRL

PATIENCE_SECONDS = 120  # only bounds a hang
POLL_SECONDS = 0.1
_WATCH_SECONDS = 0.25
_POOL_SIZE = 2
_PORT, _METRICS_PORT = 5555, 9100
_DISK = "64m"
_SAMPLE = re.compile(rb'^distrl_(\w+?)(?:_total)?(?:\{\w+="(.*)"\})? (\S+)$', re.MULTILINE)


class Broken(Exception):
    """The run did something after which the faults cannot go on."""


class Endpoint(NamedTuple):
    """Where a process, and each that replaces it, serves its metrics."""

    host: str
    port: int = _METRICS_PORT


ACTORS = [
    Endpoint(host, _METRICS_PORT + index)
    for host in (STEADY, *VICTIMS)
    for index in range(_POOL_SIZE if host == "pool" else 1)
]


async def until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (await result if asyncio.iscoroutine(result := condition()) else result):
        if time.monotonic() > deadline:
            raise Broken(f"Waited {PATIENCE_SECONDS} s for {what}.")
        await asyncio.sleep(POLL_SECONDS)


class Cluster:
    def __init__(self, settings: Sequence[str], directory: Path, resources: contextlib.ExitStack) -> None:
        self.record = Record()
        self.network = Network(HOSTS, directory, resources)
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.may_end: set[str] = set()
        self._directory, self._keys, disk = directory, directory / "keys", directory / "disk"
        self._settings = [
            *(f"actors={len(ACTORS)}", *settings, f"keys={self._keys}"),
            *(f"listen=tcp://0.0.0.0:{_PORT}", f"metrics_port={_METRICS_PORT}"),
        ]
        disk.mkdir()
        self.network.hosts["learner"].run(f"mount -t tmpfs -o size={_DISK} disk", disk)
        self.disk = self.network.hosts["learner"].view(disk)
        self.run_dir = self.disk / "run"  # wherever a fault has left it
        self.other_runs: dict[Path, dict[str, bytes]] = {}  # that have taken its former paths
        self.corrupted: set[tuple[str, int]] = set()  # the names and sizes of checkpoints that a fault cut
        self.fragment_steps = 0
        resources.callback(self._close)
        if (keygen := subprocess.run([*DISTRL, "keygen", self._keys], capture_output=True)).returncode:
            raise Broken(f"`distrl keygen` failed: {keygen.stderr.decode()}")
        self.record.secrets = [
            base64.b64decode(path.read_text().partition(":")[2]) for path in self._keys.glob("*.secret")
        ]

    @property
    def life(self) -> Life:
        return self.record.lives[-1]

    @property
    def checkpoints(self) -> Path:
        return self.run_dir / "checkpoints"

    def read_config(self) -> None:
        """Before any fault, since some take the file away."""
        config = yaml.safe_load((self.run_dir / "config.yaml").read_text())
        section = next(one for one in config.values() if isinstance(one, dict) and "rollout_length" in one)
        self.fragment_steps = int(config["envs_per_actor"] * section["rollout_length"])

    def figure(self, name: str) -> float:
        """From the present learner's last scrape."""
        return self.life.scrapes[-1].figures.get(name, 0.0) if self.life.scrapes else 0.0

    def start_learner(self, steps: int = 10**12, *settings: str) -> None:
        self.record.lives.append(Life())
        run_dir = self._directory / "disk" / self.run_dir.name
        self._start(
            "learner", ["learner", *self._settings, f"run_dir={run_dir}", f"steps={steps}", *settings]
        )

    async def stop_learner(self) -> None:
        await self.look()
        self.processes["learner"].terminate()
        if (status := await self.ended("learner")) != 128 + signal.SIGTERM:
            raise Broken(f"The learner ended with status {status} on SIGTERM.")

    async def restart_learner(self) -> None:
        """After one whose last steps are lost."""
        self.life.was_killed = True
        self.start_learner()
        await self.recovers()

    async def recovers(self) -> None:
        await self.advances()
        await self.delivers(Endpoint(STEADY))

    def start_actors(self, host: str) -> None:
        options = f"--learner=tcp://{LEARNER_NAME}:{_PORT}", f"--metrics-port={_METRICS_PORT}"
        count = [f"--count={_POOL_SIZE}"] if host == "pool" else []
        self._start(host, ["actor", *options, f"--keys={self._keys}", *count])

    async def ended(self, host: str) -> int:
        self.may_end.add(host)
        process = self.processes[host]
        await until(lambda: process.poll() is not None, f"the process on {host} to end")
        if host == "learner":
            self._note_checkpoints()
            if resumed := re.search(r"Resuming at step ([\d,]+)", self._log(host).read_text()):
                self.life.resumed = int(resumed[1].replace(",", ""))
        return process.returncode

    async def advances(self) -> None:
        """Returns once the learner, this one or the next, has trained on more steps."""
        life, before = self.life, self.figure("trained_steps")
        await until(
            lambda: self.figure("trained_steps") > (before if self.life is life else 0), "the run to advance"
        )

    async def delivers(self, actor: Endpoint) -> None:
        """Returns once the actor has sent more steps."""
        before = await self.sent_by(actor)

        async def has_sent() -> bool:
            return await self.sent_by(actor) > before

        await until(has_sent, f"the actor at {actor.host}:{actor.port} to send steps")

    async def count_sent(self, actor: Endpoint) -> None:
        steps = await self.sent_by(actor)  # another task may add to the total meanwhile
        self.record.sent += steps

    async def sent_by(self, actor: Endpoint) -> int:
        figures: Figures = {}

        async def answers() -> bool:
            figures.update(await self._scrape(actor))
            return "actor_env_steps" in figures

        await until(answers, f"the actor at {actor.host}:{actor.port} to serve metrics")
        return int(figures["actor_env_steps"])

    async def watch(self) -> None:
        """Fills the record until it is cancelled."""
        while True:
            for host, process in self.processes.items():
                if host not in self.may_end and process.poll() is not None:
                    last = self._log(host).read_text(errors="replace").strip().rpartition("\n")[2]
                    raise Broken(f"The process on {host} ended with status {process.returncode}: {last}")
            await self.look()
            if self.figure("trained_steps") and not self.figure("run_finished"):
                self.life.footprints += _footprint(
                    self.processes["learner"].pid, self.figure("actors_connected")
                )
                self.record.steady += _footprint(self.processes[STEADY].pid)
            await asyncio.sleep(_WATCH_SECONDS)

    async def look(self) -> None:
        life, asked = self.life, time.monotonic()
        self._note_checkpoints()
        figures = await self._scrape(Endpoint("learner"))
        if "env_steps" in figures and not (life.scrapes and life.scrapes[-1].at > asked):
            life.scrapes.append(Scrape(time.monotonic(), figures))

    async def _scrape(self, endpoint: Endpoint) -> Figures:
        """Over the host's loopback, which no fault touches. Empty if nothing answers."""
        loop, reply = asyncio.get_running_loop(), b""
        with self.network.hosts[endpoint.host].socket() as connection:
            connection.setblocking(False)
            try:
                async with asyncio.timeout(10):
                    await loop.sock_connect(connection, ("127.0.0.1", endpoint.port))
                    await loop.sock_sendall(connection, b"GET /metrics HTTP/1.0\r\n\r\n")
                    while part := await loop.sock_recv(connection, 1 << 16):
                        reply += part
            except OSError:
                return {}
        self.record.scraped += reply
        return {
            b"/".join(filter(None, (name, label))).decode(): float(value)
            for name, label, value in _SAMPLE.findall(reply)
        }

    def _note_checkpoints(self) -> None:
        if self.run_dir in self.other_runs:  # it is deleted, and the new one is not found yet
            return
        for path in self.checkpoints.glob("step-*.safetensors"):
            if (step := int(path.stem.removeprefix("step-"))) not in self.life.whole:
                try:
                    if (path.name, len(data := path.read_bytes())) not in self.corrupted:
                        safetensors.numpy.load(data)
                        self.life.whole.add(step)
                except FileNotFoundError:
                    pass  # a newer one has replaced it
                except safetensors.SafetensorError:
                    self.life.damaged.add(step)

    def _start(self, host: str, arguments: Sequence[str]) -> None:
        self.processes[host] = self.network.hosts[host].start([*DISTRL, *arguments], self._log(host))
        self.may_end.discard(host)

    def _log(self, host: str) -> Path:
        return self._directory / (
            f"{host}-{len(self.record.lives)}.log" if host == "learner" else f"{host}.log"
        )

    def _close(self) -> None:
        for process in self.processes.values():
            process.kill()
            process.wait()
        shutil.rmtree(self._keys, ignore_errors=True)
        copy = self._directory / "run"
        if self.run_dir.exists():
            shutil.copytree(self.run_dir, copy)
        self.record.run_files = _contents(copy)
        for path, planted in self.other_runs.items():
            changes = planted.items() ^ _contents(path).items()
            self.record.other_runs[path.name] = sorted({name for name, _ in changes})
        self.record.logs = {path.name: path.read_bytes() for path in self._directory.glob("*.log")}


def _contents(directory: Path) -> dict[str, bytes]:
    files = filter(Path.is_file, directory.rglob("*"))
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def _footprint(pid: int, peers: float = 0) -> list[Footprint]:
    """PSS without mapped files, whose share moves as other processes load the same libraries."""
    try:
        kib = re.findall(
            r"(?:Pss_Anon|Pss_Shmem|SwapPss): +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text()
        )
        files = len(list(Path(f"/proc/{pid}/fd").iterdir()))
    except OSError:
        return []
    return [Footprint(time.monotonic(), sum(map(int, kib)) / 1024, files - int(peers))] if kib else []
