"""The learner's side of `distrl.start`: it calls the environments, and saves checkpoints on request."""

import logging
import queue
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from distrl.actor.batches import ONE_CORE, open_batches
from distrl.agent.call_trust import allow_call
from distrl.agent.layout import acts_in_lockstep
from distrl.checkpoint.call_history import CallHistory, StoredCall
from distrl.config.schema import Config
from distrl.core.errors import DistrlError, RunError, blame_environment
from distrl.core.spaces import Spaces
from distrl.envs.calls import CallError
from distrl.envs.groups import open_group
from distrl.envs.seeding import seeded
from distrl.envs.source import EnvSource
from distrl.learner.evaluator import Evaluator
from distrl.learner.receiver import Receiver
from distrl.learner.resident import ResidentActor
from distrl.learner.run_writer import RunWriter
from distrl.learner.state import PendingUpdates, RunState

log = logging.getLogger(__name__)


class Order(NamedTuple):
    """Something to do between two updates. `answer` gets None, or the error that it has raised."""

    act: Callable[["Steering"], object]
    answer: Callable[[DistrlError | None], None]
    changes_task: bool = False


class Orders:
    """What another thread wants of a learner. `on_open` is called once the learner is about to train."""

    def __init__(self, on_open: Callable[["Steering"], None]) -> None:
        self.on_open = on_open
        self.waiting = queue.SimpleQueue[Order]()


class Steering:
    """Only the training thread uses it, so whatever it does falls between two updates."""

    def __init__(
        self,
        orders: Orders,
        config: Config,
        state: RunState,
        pending: PendingUpdates,
        receiver: Receiver | ResidentActor,
        evaluator: Evaluator,
        writer: RunWriter,
    ) -> None:
        self.progress = state.progress
        self._orders, self._config, self._spaces = orders, config, state.spaces
        self._state, self._pending = state, pending
        self._receiver, self._evaluator, self._writer = receiver, evaluator, writer
        self._next: Order | None = None
        orders.on_open(self)

    @property
    def dir(self) -> Path:
        return self._writer.directory.path

    def serve(self, is_evaluating: bool) -> None:
        """Carries out the next order, if there is one. The task stays as it is while it is evaluated."""
        if self._next is None and not self._orders.waiting.empty():
            self._next = self._orders.waiting.get()
        if (order := self._next) is None or (is_evaluating and order.changes_task):
            return
        self._next = None
        self._pending.check_all()  # an error here is the run's, and not the order's
        try:
            order.act(self)
        except DistrlError as error:
            order.answer(error)
        else:
            order.answer(None)

    def call(self, call: StoredCall) -> None:
        """Once this returns, the call is in a checkpoint, and comes before any later policy version."""
        config, progress = self._config, self.progress
        history = progress.calls.plus([call])
        if not isinstance(self._receiver, ResidentActor):  # whose simulator may be the only one possible
            try_calls(config, self._spaces, history)
        self._receiver.set_calls(history, progress.version + 1)
        allow_call(config, call.method)
        progress.note_call(history)
        self._evaluator.note_call()
        try:
            self._writer.saver.save()
        except OSError as error:
            log.warning("The call of %s is made, but not saved yet: %s.", call.method, error)

    def save(self, name: str) -> None:
        try:
            self._writer.directory.recover()
            self._writer.directory.save_named(name, self._pending.snapshot())
        except OSError as error:
            raise RunError(f"The checkpoint '{name}' was not saved: {error}.") from None

    def write_policy(self, path: Path) -> None:
        try:
            self._state.policy_snapshot().write(path)
        except OSError as error:
            raise RunError(f"The policy could not be handed over: {error}.") from None


def try_calls(config: Config, spaces: Spaces, history: CallHistory) -> None:
    """Does with a spare environment what a new actor would do, so that a bad call reaches no actor."""
    if not acts_in_lockstep(config, spaces):
        _try_calls_on_agents(config, history)
        return
    has_vector_form = EnvSource.of(config).has_vector_form
    is_batched = config.vectorize and not has_vector_form  # such a simulator may have a fixed size
    envs = config.envs_per_actor if is_batched else 1
    spare = config.model_copy(update={"envs_per_actor": envs, "env_workers": 0})
    with seeded(config.seed), blame_environment(config.env), ExitStack() as resources:
        try:
            with blame_environment(config.env):
                ((batch, _),) = open_batches(spare, spaces, -1, ONE_CORE, resources)
        except DistrlError as error:  # the actors may have all the ports, devices or licences
            log.warning("The call goes to the actors untried, since no spare environment opens. %s", error)
            return
        batch.reset(0)
        for call in history.replay():
            batch.call(call)
        _try_reset(batch.reset, config.env, history)
        if config.vectorize and has_vector_form and (config.eval_every or config.stop_return is not None):
            single = resources.enter_context(closing(EnvSource.of(config).single()))
            history.apply(single)  # as an evaluation will


def _try_calls_on_agents(config: Config, history: CallHistory) -> None:
    with seeded(config.seed), blame_environment(config.env), closing(EnvSource.of(config).single()) as env:
        (group := open_group(env)).reset(0)
        history.apply(env)
        _try_reset(group.reset, config.env, history)


def _try_reset(reset: Callable[[int], object], env_name: str, history: CallHistory) -> None:
    try:
        with blame_environment(env_name):
            reset(0)
    except DistrlError as error:
        raise CallError(f"After the call of '{history.root[-1].method}', a reset failed. {error}") from None
