"""Chooses how an actor steps its environments: in a loop, in worker processes, or as a vector."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from distrl.agent.spec import AgentSpec
from distrl.algorithms import ALGORITHMS
from distrl.config.schema import Config
from distrl.connectors.defaults import action_pipeline
from distrl.core import heartbeat
from distrl.core.errors import RunError
from distrl.core.machine import cores_for_each_actor, resident_bytes, usable_memory
from distrl.core.spaces import Spaces
from distrl.envs.agents import AgentBatch
from distrl.envs.batch import EnvBatch, LoopBatch, SharedBatch, SimulatorBatch, VectorBatch
from distrl.envs.batched import BatchedSimulator
from distrl.envs.inspection import shared_variables
from distrl.envs.opening import open_simulator
from distrl.envs.reader import StepReader
from distrl.envs.script_envs import EnvRecipe
from distrl.envs.seeding import generators_restored
from distrl.envs.source import EnvSource
from distrl.envs.spaces import describe_env, describe_vector
from distrl.envs.worker_pool import HAS_WORKERS, WorkerPool, shares
from distrl.exploration.sampling import ActionSampler

log = logging.getLogger(__name__)

_SLOW_STEP_SECONDS = 5e-4  # several times what handing a step to a worker costs
_WORK_FOR_A_THREAD_SECONDS = 2e-4  # in each step, several times what waking it costs
_WORK_FOR_HALVES_SECONDS = 2e-3  # in each step of the whole batch, well above one more call of the policy
_MAX_DEFAULT_WORKERS = 128
_MIN_WORKER_BYTES = 8 << 20
_WORKERS_SHARE_OF_MEMORY = 0.25
_TIMED_STEPS, _TIMED_SECONDS = 9, 0.25
_SHARING_WARNING = (
    "env '%s' is slow, but its copies change a variable of their class or module, so they step one after "
    "another. If they need not share it, set env_workers to step them at once."
)

_worker_bytes: dict[str, int] = {}  # for each `env`, as first measured: only then are its imports counted


class Host(NamedTuple):
    """The share of this machine that one actor may use."""

    cores: int
    memory: float = math.inf  # in bytes, for its workers
    directory: str = os.curdir  # where they start, since importing an environment may leave it

    @staticmethod
    def shared(actors: int, beside_learner: bool) -> "Host":
        memory = (usable_memory() or math.inf) * _WORKERS_SHARE_OF_MEMORY / actors
        return Host(cores_for_each_actor(actors, beside_learner), memory, os.getcwd())


ONE_CORE = Host(1)


class StepTime(NamedTuple):
    seconds: float
    busy_seconds: float  # the part of that time spent computing


class _LocalEnvs:
    """The actor's environments in its own process, each made when it is first needed."""

    def __init__(self, config: Config, spaces: Spaces, indices: range) -> None:
        self._config, self._spaces, self._indices = config, spaces, indices
        self._source = EnvSource.of(config)
        self._made: list[Any] = []

    def batch(self, count: int, reader: StepReader) -> EnvBatch:
        """Returns a batch of the first `count` environments."""
        self._made.extend(map(self._source.single, self._indices[len(self._made) : count]))
        found = describe_env(self._made[0], self._config.observation_keys)
        require_same_spaces(self._config, self._spaces, found)
        return (AgentBatch if self._spaces.agents else LoopBatch)(self._made[:count], reader)

    def shared_variables(self) -> object:
        return shared_variables(self._made[0], self._source.creator()[0])

    def close(self) -> None:
        for env in self._made:
            env.close()


def open_batches(
    config: Config, spaces: Spaces, actor_index: int, host: Host, resources: ExitStack
) -> list[tuple[EnvBatch, range]]:
    """Opens the actor's environments as one batch or two halves, each with its range of environments.

    This is the one place that picks a subclass of `EnvBatch`. `resources` closes the batches.
    """
    reader, count = AgentSpec(config, spaces, 1).reader, config.envs_per_actor
    reader.refuses_late_mask = config.refuse_late_mask
    reader.precision.is_on = True  # only in training: a loaded policy takes observations as they are
    if simulator := open_run_simulator(config, spaces, resources):
        # A recording would take the shortened episodes for whole ones.
        return [(SharedBatch(simulator, reader, config.spread_episodes and not config.record), range(count))]
    if config.vectorize and not spaces.agents:
        return list(_vector_batches(config, spaces, reader, host, resources))
    indices = range(actor_index * count, (actor_index + 1) * count)
    with ExitStack() as trial:
        local_envs = trial.enter_context(closing(_LocalEnvs(config, spaces, indices)))
        if not (workers := _worker_count(config, spaces, reader, local_envs, host)):
            resources.enter_context(trial.pop_all())
            return [(local_envs.batch(count, reader), range(count))]
    log.info("%d workers step the environments.", workers)
    pool = WorkerPool(
        EnvRecipe.of(config),
        indices,
        workers,
        reader,
        spaces.action,
        config.stall_seconds,
        host.directory,
    )
    resources.callback(pool.close)
    return pool.batches(min(_max_groups(config), workers))


def open_run_simulator(config: Config, spaces: Spaces, resources: ExitStack) -> BatchedSimulator | None:
    """Opens the batched simulator of a complete config, if it has one, for as long as `resources`."""
    if not config.vectorize or spaces.agents:
        return None
    source, count = EnvSource.of(config), config.envs_per_actor
    if simulator := resources.enter_context(open_simulator(source, count, config.device)):
        require_same_spaces(config, spaces, describe_vector(simulator, config.observation_keys))
        if simulator.num_envs != count:
            raise RunError(
                f"The simulator '{config.env}' has {simulator.num_envs} environments here, and {count} at "
                "the learner. Let it take their number as the argument num_envs."
            )
    return simulator


def default_workers(step: StepTime, envs: int, host: Host, worker_bytes: int) -> int:
    """Returns how many worker processes are worth starting, given the time of one step."""
    if step.seconds < _SLOW_STEP_SECONDS:
        return 0
    if step.busy_seconds < step.seconds / 4:  # the environments mostly wait, and can all wait at once
        wanted = envs
    elif (at_once := round(host.cores * step.seconds / step.busy_seconds)) > 1:
        wanted = 2 * at_once  # each half can use all the cores while the policy serves the other
    else:
        return 0
    room = host.memory / max(worker_bytes, _MIN_WORKER_BYTES)
    most = int(min(wanted, envs, _MAX_DEFAULT_WORKERS, room))
    # A step lasts as long as the largest share, so more workers with the same largest share gain nothing.
    return math.ceil(envs / math.ceil(envs / most)) if most > 1 else 0


def _max_groups(config: Config) -> int:
    """Halves give other rounding and random numbers, and a user's algorithm may need the whole batch."""
    return 1 if config.deterministic or ":" in config.algorithm else 2


def _worker_count(
    config: Config, spaces: Spaces, reader: StepReader, local_envs: _LocalEnvs, host: Host
) -> int:
    if config.env_workers is not None:
        local_envs.batch(1, reader)  # checks the spaces
        return min(config.env_workers, config.envs_per_actor)
    must_stay_local = config.deterministic or ALGORITHMS[config.algorithm].searches
    if must_stay_local or config.envs_per_actor == 1 or not HAS_WORKERS:
        return 0
    resident = resident_bytes() or 0
    first, shared = local_envs.batch(1, reader), local_envs.shared_variables()
    with generators_restored():
        step = _timed_step(first, spaces, spaces.slots_per_env)
    worker_bytes = _worker_bytes.setdefault(config.env, (resident_bytes() or 0) - resident)
    if workers := default_workers(step, config.envs_per_actor, host, worker_bytes):
        local_envs.batch(2, reader)
        if local_envs.shared_variables() != shared:  # as a counter does that gives each copy a port
            log.warning(_SHARING_WARNING, config.env)
            return 0
    return workers


def _vector_batches(
    config: Config, spaces: Spaces, reader: StepReader, host: Host, resources: ExitStack
) -> Iterator[tuple[EnvBatch, range]]:
    source, count = EnvSource.of(config), config.envs_per_actor
    threads = groups = 1
    if source.is_simulator and host.cores > 1 and count > 1:
        seconds = _simulator_seconds(source, spaces, reader, count)
        groups = _max_groups(config) if seconds >= _WORK_FOR_HALVES_SECONDS else 1
        # The halves step alternately, so each gets all the cores but that of the policy.
        threads = max(int(min(host.cores - (groups > 1), seconds / groups / _WORK_FOR_A_THREAD_SECONDS)), 1)
    for share in shares(count, groups):
        envs = source.vector(len(share), min(threads, len(share)))
        batch = (SimulatorBatch if source.is_simulator else VectorBatch)(envs, len(share), reader)
        resources.callback(batch.close)
        require_same_spaces(config, spaces, describe_vector(envs, config.observation_keys))
        yield batch, share


def _simulator_seconds(source: EnvSource, spaces: Spaces, reader: StepReader, count: int) -> float:
    """Returns the time that one thread needs for a step of the whole batch."""
    if any(part.is_bytes for part in spaces.observation):  # drawing is slow, and so is starting an emulator
        return math.inf
    with closing(SimulatorBatch(source.vector(count), count, reader)) as envs:
        return _timed_step(envs, spaces, count).seconds


def _timed_step(envs: EnvBatch, spaces: Spaces, slots: int) -> StepTime:
    """Returns the median time of a few steps with random legal actions.

    A step that fails counts as instant, since the policy's own actions may still work.
    """
    layout, rng = spaces.layout, np.random.default_rng(0)
    times: list[tuple[float, float]] = []
    sample = ActionSampler(layout)
    connectors = action_pipeline([], spaces.action, slots, seed=0, unsquash=True)
    sample.set_log_std(np.full(layout.continuous, -1.0))
    try:
        step: Any = envs.reset(0)
        while len(times) < 3 or (len(times) < _TIMED_STEPS and sum(one[0] for one in times) < _TIMED_SECONDS):
            actions = connectors.action(sample(np.zeros((slots, layout.size)), step.mask, rng)[0])
            queued, busy, started = _queued_seconds(), time.process_time(), time.perf_counter()
            envs.send(actions)
            step = envs.receive()
            seconds, busy = time.perf_counter() - started, time.process_time() - busy
            times.append((max(seconds - (_queued_seconds() - queued), min(busy, seconds)), busy))
            heartbeat.beat()
    except (Exception, SystemExit):
        return StepTime(0.0, 0.0)
    return StepTime(*map(median, zip(*times, strict=True)))


def _queued_seconds() -> float:
    """Returns this thread's time spent waiting for a core, which is not the environment's time."""
    with contextlib.suppress(OSError):
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0.0


def require_same_spaces(config: Config, spaces: Spaces, found: Spaces) -> None:
    if not spaces.fit(found):
        raise RunError(
            f"The environment '{config.env}' has other spaces here ({found}) than at the learner ({spaces}). "
            "Install the same version of it on both."
        )
