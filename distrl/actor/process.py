"""`python -m distrl.actor.process OPTIONS`: one of a `Launcher`'s actors."""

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
    SOUND,
    SOUND_AFTER_SECONDS,
    ActorOptions,
)
from distrl.actor.loop import ReportedFailure, run_actor
from distrl.core.errors import DistrlError, InputError
from distrl.core.processes import exit_with_parent, inherited
from distrl.core.signals import Terminated, raise_on_sigterm
from distrl.envs.recipe import PickledEnv, using


class _Proof:
    """Tells the launcher, by a byte in a pipe, that this actor has delivered, and later that it is sound."""

    def __init__(self, pipe: int) -> None:
        self._pipe: int | None = pipe
        self.first_at: float | None = None

    def note_delivery(self) -> None:
        if self._pipe is None:
            return
        if self.first_at is None:
            self.first_at = time.monotonic()
            os.write(self._pipe, DELIVERED)
        elif time.monotonic() - self.first_at >= SOUND_AFTER_SECONDS:
            os.write(self._pipe, SOUND)
            self._pipe = None


def _receive(name: str, handle: int, size: int) -> PickledEnv:
    with open(inherited(handle), "rb") as pipe:
        return PickledEnv.received(name, pipe.read(size))


def main(options: ActorOptions, quiet: bool, proofs: int, parcel: tuple[str, int, int] | None) -> None:
    exit_with_parent()
    if not quiet:
        logging.basicConfig(level=logging.INFO, format="%(message)s")
    proof = _Proof(inherited(proofs))
    try:
        raise_on_sigterm()
        with using(_receive(*parcel) if parcel else None):
            run_actor(options, proof.note_delivery, beside_learner=quiet)
    except Terminated as stopped:
        sys.exit(stopped.exit_status)
    except DistrlError as error:
        is_reported = isinstance(error, ReportedFailure)
        if not (quiet and is_reported):
            print(f"error: {error}", file=sys.stderr)
        if is_reported and proof.first_at is None and error.exit_status != InputError.exit_status:
            sys.exit(FAILED_AT_START)
        sys.exit(error.exit_status if is_reported or isinstance(error, InputError) else NO_LEARNER)
    finally:
        gc.freeze()  # spares the interpreter a last walk over everything imported


if __name__ == "__main__":
    fields, *rest = json.loads(sys.argv[1])
    main(ActorOptions(*fields), *rest)
