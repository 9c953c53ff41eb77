"""Actor processes on this machine, each replaced when it crashes."""

import contextlib
import json
import logging
import os
import signal
import time
from typing import TYPE_CHECKING, NamedTuple

from distrl.core.errors import InputError
from distrl.core.processes import Child, allow_open_files, handle_of, piped

if TYPE_CHECKING:
    from distrl.envs.recipe import PickledEnv
    from distrl.transport.keys import KeySource

log = logging.getLogger(__name__)

MAX_LOCAL_ACTORS = 256
GRACE_SECONDS = 2.0  # for an actor that has been told to end to close its environments
# A crash loop: this many actors in a row, none of which delivered fragments for that long.
MOST_CRASHES, SOUND_AFTER_SECONDS = 5, 10.0
NO_LEARNER = 3  # a local actor's exit status when there is none that it can work with
FAILED_AT_START = 4  # and when it has reported an error before its first fragment
DELIVERED, SOUND = b"d", b"s"  # what it writes to its launcher's pipe
_FINAL_STATUSES = (0, InputError.exit_status, NO_LEARNER)  # another actor would end the same way
_FIRST_PAUSE_SECONDS = _TICK_SECONDS = 0.1


class ActorOptions(NamedTuple):
    learner: str
    keys: "KeySource | None"
    metrics_host: str
    metrics_port: int | None
    patience: float | None = None
    host_actors: int = 1  # that share this host's cores


def require_launchable(count: int, first_metrics_port: int | None) -> None:
    if count > MAX_LOCAL_ACTORS:
        raise InputError(
            f"{count} actors are asked for, but one command starts at most {MAX_LOCAL_ACTORS}. For more, run "
            "`distrl learner` and several `distrl actor` commands."
        )
    if first_metrics_port and first_metrics_port + count > 65536:
        raise InputError(f"{count} metrics ports from {first_metrics_port} go beyond 65535. Start lower.")


def describe_exit(status: int) -> str:
    if status == FAILED_AT_START:
        return "failed before its first fragment"
    with contextlib.suppress(ValueError):
        name = signal.Signals(-status).name
        return f"was killed by {name}" + (", as when memory runs out" if name == "SIGKILL" else "")
    return f"ended with status {status}"


class _Post:
    """One actor, and those that follow it."""

    def __init__(self, options: ActorOptions, quiet: bool, recipe: "PickledEnv | None") -> None:
        self.status: int | None = None  # of the last that ended
        self.is_abandoned = self.is_held = False
        self.restarts = 0
        self._options, self._quiet, self._recipe = options, quiet, recipe
        self._crashes, self._start_at = 0, 0.0
        self._has_delivered = self._is_sound = False
        self._proofs, self._childs_end = os.pipe()
        self._child: Child | None = self._start()

    def tend(self, any_has_delivered: bool) -> None:
        """Until an actor has delivered, a new one would most likely repeat the error that the last met."""
        if self._child and (status := self._child.exit_status()) is not None:
            self._child.stop()
            self._child, self.status = None, status
            self._read_proofs()
            self._crashes, self._is_sound = 1 if self._is_sound else self._crashes + 1, False
            self._start_at = time.monotonic() + _FIRST_PAUSE_SECONDS * 2 ** (self._crashes - 1)
            self.is_abandoned = status in _FINAL_STATUSES or self._crashes >= MOST_CRASHES
            if self.is_abandoned and status not in _FINAL_STATUSES:
                log.error(
                    "Giving up on a local actor that has crashed %d times in a row. The last one %s.",
                    *(self._crashes, describe_exit(status)),
                )
        self.is_held = not self._child and self.status == FAILED_AT_START and not any_has_delivered
        if not (self._child or self.is_abandoned or self.is_held) and time.monotonic() >= self._start_at:
            log.warning("A local actor %s. Starting another.", describe_exit(self.status or 0))
            self._child = self._start()
            self.restarts += 1

    def has_delivered(self) -> bool:
        if not self._has_delivered:
            self._read_proofs()
        return self._has_delivered

    def terminate(self) -> None:
        if self._child:
            self._child.terminate()

    def close(self, grace_seconds: float) -> None:
        if self._child:
            self._child.stop(grace_seconds)
        os.close(self._proofs)
        os.close(self._childs_end)

    def _start(self) -> Child:
        options, pipes, parcel = self._options, [self._childs_end], None
        with contextlib.ExitStack() as closing:
            if recipe := self._recipe:
                pipes.append(closing.enter_context(piped(recipe.pickled)))
                parcel = recipe.name, handle_of(pipes[1]), len(recipe.pickled)
            if isinstance(options.keys, bytes):  # any user can read a command line
                pipes.append(closing.enter_context(piped(options.keys)))
                options = options._replace(keys=handle_of(pipes[-1]))
            arguments = json.dumps([options, self._quiet, handle_of(pipes[0]), parcel])
            return Child("distrl.actor.process", [arguments], pipes=pipes)

    def _read_proofs(self) -> None:
        os.write(self._childs_end, b"0")  # so that the read never waits
        proofs = os.read(self._proofs, 64)
        self._has_delivered |= DELIVERED in proofs
        self._is_sound |= SOUND in proofs


class Launcher:
    def __init__(self) -> None:
        self._posts: list[_Post] = []
        self._tended_at = 0.0
        self.restarts = 0
        self.last_statuses: list[int] = []  # of each place where an actor has ended
        self.final_statuses: list[int] = []  # of those where no other will follow

    def start(
        self, count: int, options: ActorOptions, quiet: bool, recipe: "PickledEnv | None" = None
    ) -> None:
        """Metrics ports count up. Actors are `quiet` where their learner speaks for them."""
        first_port = options.metrics_port
        require_launchable(count, first_port)
        allow_open_files()
        for index in range(count):
            own = options._replace(metrics_port=first_port and first_port + index)
            self._posts.append(_Post(own, quiet, recipe))

    def supervise(self) -> None:
        """Call it often."""
        if time.monotonic() - self._tended_at >= _TICK_SECONDS:
            self._tended_at = time.monotonic()
            any_has_delivered = any(post.has_delivered() for post in self._posts)
            for post in self._posts:
                post.tend(any_has_delivered)
            is_over = all(post.is_abandoned or post.is_held for post in self._posts)
            self.restarts = sum(post.restarts for post in self._posts)
            ended = [
                (one.status, one.is_abandoned or is_over) for one in self._posts if one.status is not None
            ]
            self.last_statuses = [status for status, _ in ended]
            self.final_statuses = [status for status, is_final in ended if is_final]

    def terminate(self) -> None:
        for post in self._posts:
            post.terminate()

    def close(self, grace_seconds: float = 0.0) -> None:
        deadline = time.monotonic() + grace_seconds
        while self._posts:
            self._posts.pop().close(max(0.0, deadline - time.monotonic()))


def run_group(count: int, options: ActorOptions) -> int:
    """Until one of the actors hears that the run is over, or none is left. Returns an exit status."""
    with contextlib.closing(Launcher()) as launcher:
        try:
            launcher.start(count, options._replace(host_actors=count), quiet=False)
            while 0 not in launcher.final_statuses and len(launcher.final_statuses) < count:
                time.sleep(_TICK_SECONDS)
                launcher.supervise()
            if 0 in launcher.final_statuses:
                launcher.close(GRACE_SECONDS)
        finally:
            launcher.terminate()
            launcher.close(GRACE_SECONDS)
    statuses = launcher.final_statuses
    return InputError.exit_status if InputError.exit_status in statuses else int(any(statuses))
