"""Plays an evaluation's episodes in child processes, each with its own environments and copy of the policy.

`python -m distrl.evaluation.workers JOB RESULT` is such a child. Its job is pickled, as the user's own code
on its way down a pipe to their own process. Its result is JSON.
"""

import json
import pickle
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import fields
from typing import IO, Any

import cloudpickle  # type: ignore[import-untyped]

from distrl.checkpoint.file import Checkpoint
from distrl.config.script_keys import script_code
from distrl.config.sources import UserConfig
from distrl.config.validation import validate
from distrl.core.consent import give_consent
from distrl.core.errors import DistrlError, InputError, RunError, error_fields, error_from
from distrl.core.processes import Child, exit_with_parent, handle_of, inherited, piped
from distrl.core.script_code import receive_from_parent
from distrl.envs.source import evaluation_index, preparing_envs
from distrl.envs.worker_pool import shares
from distrl.evaluation.result import PlayedEpisode

Play = Callable[[Checkpoint, range], Sequence[PlayedEpisode]]


def play_in_workers(play: Play, checkpoint: Checkpoint, seeds: range, count: int) -> list[PlayedEpisode]:
    """Calls `play` in each worker, with its share of the seeds. The first failure ends all of them."""
    config = checkpoint.config
    rest = {one.name: getattr(checkpoint, one.name) for one in fields(checkpoint) if one.name != "config"}
    try:
        job = cloudpickle.dumps((play, type(checkpoint), rest | {"learning": {}, "critic": {}}))
    except Exception as error:
        raise InputError(
            f"The policy's connectors cannot be handed to workers: {error}. Leave out workers."
        ) from None
    first_part = pickle.dumps((script_code(config), config.plain()))
    results: dict[Child, IO[bytes]] = {}
    with ExitStack() as resources:
        waiting = resources.enter_context(ThreadPoolExecutor(count))
        for number, share in enumerate(shares(len(seeds), min(count, len(seeds)))):
            result = resources.enter_context(tempfile.TemporaryFile())
            own_part = pickle.dumps((number, seeds[share.start : share.stop]))
            with piped(first_part + job + own_part) as pipe:
                pipes = [pipe, result.fileno()]
                child = Child(__name__, [str(handle_of(one)) for one in pipes], pipes=pipes)
            resources.callback(child.stop)
            results[child] = result
        ends = {waiting.submit(child.wait): child for child in results}
        played = {ends[end]: _read(ends[end], results[ends[end]], config.env) for end in as_completed(ends)}
    return [episode for child in results for episode in played[child]]


def _read(child: Child, result: IO[bytes], env: str) -> list[PlayedEpisode]:
    result.seek(0)
    try:
        answer = json.load(result)
    except ValueError:
        raise RunError(f"A worker that played '{env}' ended with status {child.exit_status()}.") from None
    if "error" in answer:
        raise error_from(answer)
    return [PlayedEpisode(*one) for one in answer["played"]]


def _work(job: IO[bytes]) -> Sequence[PlayedEpisode]:
    code, keys = pickle.load(job)
    receive_from_parent(code)
    give_consent(keys)  # the parent has checked these names, and has run them
    config = validate(UserConfig(keys))
    (play, kind, rest), (number, seeds) = pickle.load(job), pickle.load(job)
    checkpoint = kind(config, **rest)
    with evaluation_index(-1 - number), preparing_envs(checkpoint.progress.calls.apply):
        played: Sequence[PlayedEpisode] = play(checkpoint, seeds)
    return played


def main(job_handle: int, result_handle: int) -> None:
    exit_with_parent()
    answer: dict[str, Any]
    with open(inherited(job_handle), "rb") as job, open(inherited(result_handle), "w") as result:
        try:
            answer = {"played": _work(job)}
        except DistrlError as error:
            answer = error_fields(error)
        json.dump(answer, result)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
