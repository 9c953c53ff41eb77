"""The entry point of an actor that a `Launcher` starts: `python -m distrl.actor.process OPTIONS`."""

import gc
import json
import logging
import os
import sys
import time

from distrl.actor.launcher import (
    DELIVERED,
    FAILED_AT_START,
    NO_LEARNER,
    STABLE,
    STABLE_AFTER_SECONDS,
    ActorOptions,
)
from distrl.actor.loop import ReportedFailure, run_actor
from distrl.core.errors import DistrlError, InputError
from distrl.core.interrupts import Terminated, raise_on_sigterm
from distrl.core.processes import exit_with_parent, inherited
from distrl.envs.script_envs import PickledEnv, using


class _ProgressPipe:
    """Tells the launcher when this actor has sent its first fragment, and when it counts as stable."""

    def __init__(self, pipe: int) -> None:
        self._pipe, self._is_stable = pipe, False
        self.first_at: float | None = None

    def note_delivery(self) -> None:
        if self.first_at is None:
            self.first_at = time.monotonic()
            os.write(self._pipe, DELIVERED)
        elif not self._is_stable and time.monotonic() - self.first_at >= STABLE_AFTER_SECONDS:
            self._is_stable = True
            os.write(self._pipe, STABLE)


def _read_env(name: str, handle: int, size: int) -> PickledEnv:
    with open(inherited(handle), "rb") as pipe:
        return PickledEnv(name, pickled=pipe.read(size))


def main(
    options: ActorOptions, quiet: bool, progress_pipe: int, env_pipe: tuple[str, int, int] | None
) -> None:
    exit_with_parent()
    if not quiet:
        logging.basicConfig(level=logging.INFO, format="%(message)s")
    progress = _ProgressPipe(inherited(progress_pipe))
    try:
        raise_on_sigterm()
        with using(_read_env(*env_pipe) if env_pipe else None):
            run_actor(options, progress.note_delivery, beside_learner=quiet)
    except Terminated as stopped:
        sys.exit(stopped.exit_status)
    except DistrlError as error:
        is_reported = isinstance(error, ReportedFailure)
        if not (quiet and is_reported):
            print(f"error: {error}", file=sys.stderr)
        if is_reported and progress.first_at is None and error.exit_status != InputError.exit_status:
            sys.exit(FAILED_AT_START)
        sys.exit(error.exit_status if is_reported or isinstance(error, InputError) else NO_LEARNER)
    finally:
        gc.freeze()  # skips the slow garbage collection at exit


if __name__ == "__main__":
    fields, *rest = json.loads(sys.argv[1])
    main(ActorOptions(*fields), *rest)
