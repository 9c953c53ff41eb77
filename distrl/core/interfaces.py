"""The whole architecture: an algorithm is a half that acts and a half that learns.

    actor                                        learner
    -----                                        -------
    for each credit:                             while the run goes on:
        acting.load(newest weights)                  publish(learning.weights())
        for each step:                               batch = the next `demand.fragments` fragments
            columns = acting.explore(inputs)         metrics = learning.update(batch, progress)
        send the fragment

Neither half knows about sockets, files or metrics servers.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Protocol,
    SupportsFloat,
    runtime_checkable,
)

import numpy as np

from distrl.core.fragment import Fragment
from distrl.core.parameters import Weights
from distrl.core.ranks import ALONE, Ranks
from distrl.core.rewards import Signal
from distrl.core.search import Planner, Simulator
from distrl.core.settings import Settings
from distrl.core.spaces import ActionLayout, Spaces, Symmetry
from distrl.core.specs import Array, Arrays, Columns
from distrl.core.views import BoundView, Inputs, View

if TYPE_CHECKING:
    from torch import Tensor, nn

Tensors = dict[str, "Tensor"]
CompileMode = Literal["auto", "native", "traced", "eager"]
Precision = Literal["float32", "bfloat16", "auto"]

UPDATES = "updates"  # among an update's metrics, how many updates the batch counts as, if not one
DRAW = "draw"  # among `explore`'s columns, the action before it was clipped, if later steps depend on that


class Distribution(Protocol):
    """Over actions [row, value] in a policy's own terms: choices from zero, then continuous values."""

    @property
    def shares(self) -> Array:
        """[row, choice] the probabilities, if an action is one choice."""

    def log_prob(self, action: Array, sides: Array) -> Array | None:
        """[row], or None if continuous values have no density.

        Where `sides` [row, continuous value] is -1 or 1, the value was clipped at its lower or upper bound,
        and counts with the probability of everything beyond.
        """

    def draw(self, rng: np.random.Generator) -> Array: ...

    def best(self) -> Array:
        """The noise-free action."""


class Retraced(NamedTuple):
    distribution: Distribution
    columns: Arrays  # what acting would have noted for its next steps, had it drawn the given action


class Stateful(Protocol):
    def state(self) -> Arrays: ...

    def load(self, state: Arrays) -> None: ...


class ActingProtocol(Protocol):
    """Chooses actions for inputs shaped [env, ...]."""

    def load(self, weights: Arrays) -> None: ...

    def explore(self, inputs: Arrays) -> Arrays:
        """An `action` to learn from, and the algorithm's other columns, each [env, ...]."""

    def exploit(self, inputs: Arrays) -> Arrays:
        """The same, with the noise-free action."""

    def retrace(self, inputs: Arrays, action: Array) -> Retraced:
        """What `explore` draws from, and where drawing `action` [env, value] would leave it."""


@runtime_checkable
class SearchingProtocol(ActingProtocol, Protocol):
    """An acting half that can also look ahead. `explore` and `exploit` are its network alone."""

    has_seen_returns: bool  # whether training met rewards before the ends of episodes

    def planner(self, simulator: Simulator, envs: int, simulations: int | None = None) -> Planner:
        """For up to `envs` environments at once, by default with as many simulations as in training."""


class ModelInputs(NamedTuple):
    """A fragment as a model's inputs."""

    steps: Arrays  # [time * env, ...]
    bootstraps: Arrays  # [env + episode, ...] at the fragment's last row, then at each episode's end


class InputIndex(NamedTuple):
    """Where a fragment has each input. A point is a step or, after all steps, a bootstrap."""

    observations: dict[str, list[Array]]  # by stored column, the pieces [row, ...] that make its table
    steps: Arrays  # by column, a table [row, ...] of what was done and paid
    points: slice  # of an observation's table
    rows: Arrays  # by view, [point, shift] of its column's table
    in_episode: Arrays  # by view of `steps`, [point, shift]


class Scaling(NamedTuple):
    """A column becomes (value - mean) * scale, within plus and minus `clip`."""

    column: str
    mean: Array
    scale: Array
    clip: float


class InputBuilderProtocol(Protocol):
    """From what fragments store to a model's inputs: the `plain` observation columns, and the `views`."""

    stored: Columns
    plain: Sequence[str]
    views: Mapping[str, BoundView]

    def __call__(self, fragment: Fragment) -> ModelInputs: ...

    def look_up(self, fragment: Fragment) -> InputIndex:
        """Copies no observation and calls no connector, so any thread can."""

    def show(self, stored: Arrays) -> Arrays:
        """Stored observations [row, ...] through the remaining connectors."""

    def scalings(self) -> list[Scaling] | None:
        """All that `show` does now, if it only scales; then any device can do it."""


class ReplayStore(Protocol):
    """State too large to write whole with each checkpoint, in numbered blocks."""

    unsaved: set[int]

    def numbers(self) -> range: ...

    def block(self, number: int) -> Arrays:
        """One that is not among the `numbers` has the same arrays, with no rows."""

    def restore(self, blocks: Iterable[Arrays]) -> None:
        """After `load`. Some blocks may be missing."""


class LearningProtocol(Stateful, Protocol):
    @property
    def archive(self) -> ReplayStore | None: ...

    def prepare(self, batch: Fragment) -> Fragment:
        """The same batch, with its upload begun. Another thread calls this while the last batch trains."""

    def update(self, batch: Fragment, progress: float) -> Mapping[str, SupportsFloat]:
        """Learn from a batch, prepared or not, when the share `progress` of the run is done.

        Returns metrics. One that is a tensor stays on its device until it is reported, and must not change.
        """

    def weights(self) -> Weights:
        """A copy of what the acting half loads."""

    def inherit(self, state: Arrays) -> None:
        """Take another run's networks and the scales of their outputs, and nothing else of its state."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Demand:
    """The data that makes one batch."""

    fragment_length: int
    fragments: int
    max_lag: int | None  # None: no fragment is ever too old


@dataclass(frozen=True)
class Task:
    """The part of a run's config that every algorithm is built from."""

    inputs: Inputs
    actions: ActionLayout
    network: Any
    signals: Mapping[str, Signal]  # `env` first; no field is left unset
    envs_per_actor: int  # counting each agent
    rescales_actions: bool = True
    is_plain: bool = False  # the one input is the environment's own observation, as a vector
    env_args: Mapping[str, Any] = field(default_factory=dict)
    is_game: bool = False
    symmetries: Sequence[Symmetry] = ()  # of the one input
    acting_device: str = "cpu"
    acting_precision: Precision = "float32"
    acting_mode: CompileMode = "traced"  # on a GPU that is a CUDA graph, with no compiler to wait for


@dataclass(frozen=True)
class Hardware:
    device: str
    compile: CompileMode
    precision: Precision = "float32"
    should_stop: Callable[[], bool] = lambda: (
        False
    )  # when true, return early so that the run can save and exit
    ranks: Ranks = ALONE  # each gets every batch, and the same answer from `should_stop`
    local_ranks: int = 1  # that share this host's memory


class AlgorithmProtocol(Protocol):
    section: ClassVar[str]  # of a config
    settings_type: ClassVar[type[Settings]]
    is_learner_bound: ClassVar[bool]  # actors mostly wait, so the learner may use their cores
    searches: ClassVar[bool]  # its acting half is `SearchingProtocol`
    metrics: ClassVar[Mapping[str, str]]  # `name`, or `name/label` for one with a label: meaning

    def __init__(self, settings: Any, task: Task) -> None: ...

    @staticmethod
    def defaults(spaces: Spaces, has_images: bool) -> dict[str, Any]:
        """Config values that suit the environment, for the keys that the user leaves out."""

    @staticmethod
    def columns(settings: Any, actions: ActionLayout, network: Any) -> Columns:
        """What the acting half returns for one environment."""

    @staticmethod
    def views(settings: Any, network: Any) -> dict[str, View]:
        """What it needs to see beside the observation. Their names start with `state/`."""

    @staticmethod
    def total_envs(settings: Any) -> int:
        """How many environments to spread over the actors when `envs_per_actor` is left out."""

    @staticmethod
    def derived(settings: Any, total_envs: int) -> dict[str, Any]:
        """Settings that follow from a run's first size, and then stay when it is resumed at another."""

    def demand(self) -> Demand: ...

    def acting(self, rng: np.random.Generator, place: float = 0.0) -> ActingProtocol:
        """`place` runs from 0 for the first actor to 1 for the last."""

    def learning(self, seed: int, sight: InputBuilderProtocol, hardware: Hardware) -> LearningProtocol: ...


@runtime_checkable
class Exportable(Protocol):
    def exported(self, weights: Arrays) -> "nn.Module":
        """The acting half's `exploit` with these weights, as a module from `Tensors` to `Tensors`."""
