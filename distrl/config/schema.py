"""The keys of a config."""

import functools
import os
import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    JsonValue,
    TypeAdapter,
    create_model,
    field_validator,
)

from distrl.algorithms import ALGORITHMS
from distrl.connectors.registry import split
from distrl.core.interfaces import CompileMode, Precision
from distrl.core.rewards import MAX_SIGNALS, Signal, SignalName
from distrl.core.settings import Arguments, Count, Fraction, Integer, Number, Positive, Settings
from distrl.core.specs import MASK
from distrl.core.views import View
from distrl.envs.masks import MaskSource
from distrl.networks.settings import NetworkSettings
from distrl.networks.shapes import STATE
from distrl.transport.address import Address
from distrl.transport.compression import Compression


def _read_entries(value: Any) -> Any:
    """One connector will do for a list of one."""
    return [] if value is None else [value] if isinstance(value, str | dict) else value


def _check_entry(entry: Any) -> Any:
    split(entry)
    return TypeAdapter(JsonValue).validate_python(entry)


def _drop_nulls(views: Any) -> Any:
    """An override can take a preset's view away."""
    return {name: one for name, one in views.items() if one is not None} if isinstance(views, dict) else views


def _check_view_name(name: str) -> str:
    if name == MASK or name.startswith(STATE):
        raise ValueError("that name is reserved; give the view another, and set its `column`")
    return name


MAX_ENV_WORKERS = 512

Port = Annotated[Integer, Field(ge=0, le=65535)]
Entries = Annotated[
    list[Annotated[Any, AfterValidator(_check_entry)]],
    Field(max_length=64),
    BeforeValidator(_read_entries),
]
ViewSection = Annotated[
    dict[Annotated[str, AfterValidator(_check_view_name)], View],
    Field(max_length=64),
    BeforeValidator(_drop_nulls),
]

# These say where, how and for how long a run runs. All other keys make the experiment.
MOVABLE_KEYS = frozenset(
    {
        *("version", "steps", "stop_return", "actors", "envs_per_actor", "vectorize", "deterministic"),
        *("env_workers", "device", "actor_device", "learner_threads", "compile", "precision"),
        *("run_dir", "checkpoint_seconds", "listen"),
        *("metrics_host", "metrics_port", "actor_metrics_port", "tensorboard", "eval_every", "eval_episodes"),
        *("record", "record_every", "ope_dataset", "ope_columns", "ope_greedy"),
        *("keys", "insecure", "compression", "stall_seconds", "linger_seconds"),
        *("init_from", "resume_changed", "eval_opponent", "refuse_late_mask"),
        *("ddpg.replay_size", "alphazero.replay_size"),
    }
)


def experiment_keys(flattened: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flattened.items() if not MOVABLE_KEYS & {key, key.partition(".")[0]}}


def naming_keys(flat: dict[str, Any]) -> dict[str, Any]:
    """Those that a default `run_dir` follows."""
    origin = {"init_from": os.path.normpath(str(flat["init_from"]))} if flat.get("init_from") else {}
    return experiment_keys(flat) | origin


class Config(Settings):
    """`config_type` adds the algorithm's own section. `resolve` fills in what is left out.

    A stored config that lacks a key takes the default written here, so these must never change. None lacks
    `version`.
    """

    version: Literal[1, 2] = 2
    """Of the config format."""
    env: Annotated[str, Field(min_length=1)]
    """A Gymnasium id, `module:Id-v0`, `module:callable`, a simulator's task or a game; see
    [Environments](environments.md). From Python, also a callable that returns an environment.
    """
    env_args: Arguments = Field(default_factory=dict)
    """Keyword [arguments](environments.md#arguments) for `env`."""
    algorithm: str = "ppo"
    """`ppo`, `ddpg`, `td3`, `sac` or `alphazero`; see [Algorithms](algorithms.md). Or [your
    own](new-algorithm.md), as `module:Class`.
    Default varies: for a game `alphazero`.
    """
    seed: Annotated[Integer, Field(ge=0, lt=2**63)] = 0
    """Of the first weights, the environments and every draw."""
    steps: Count = 1_000_000
    """Environment steps over all actors. The run ends with the batch that reaches it.
    Default varies: for AlphaZero with one player 200,000.
    """
    stop_return: Number | None = None
    """Ends the run once `mean_return` reaches this, and [an evaluation confirms
    it](runs.md#stopping-at-a-return).
    """
    gamma: Fraction = 0.99
    """The discount.
    Default varies: for AlphaZero 1.
    """
    normalize_observations: bool = True
    """Standardises the vector, and images without a bound, by their running mean and variance.
    Default varies: false if the space is all Discrete or MultiDiscrete, or a built-in game's.
    """
    observation_clip: Positive = 5.0
    """Bound on a normalised observation."""
    rescale_actions: bool = True
    """The policy's [-1, 1] spans a Box's bounds. Actions are clipped to the bounds either way."""
    action_mask: MaskSource = "none"
    """Where the legal actions come from; see [Masks](environments.md#masks).
    Default: where one is found.
    """
    refuse_late_mask: bool = False
    """Stops the run if a step's info has a mask, though the first reset gave none.
    Default: true for discrete actions, unless a mask is found or `action_mask` is set.
    """
    connectors: Entries = []  # noqa: RUF012 (pydantic copies it)
    """What observations and rewards pass through; see [Connectors](connectors.md)."""
    action_connectors: Entries = []  # noqa: RUF012
    """What actions pass through; see [Connectors](connectors.md)."""
    views: ViewSection = Field(default_factory=dict)
    """By name, [shifted columns](#views) that the network sees."""
    rewards: Annotated[dict[SignalName, Signal], Field(max_length=MAX_SIGNALS)] = Field(default_factory=dict)
    """By name, the [reward signals](#rewards) to train on."""
    network: NetworkSettings = Field(default_factory=NetworkSettings)
    """The [networks' shape](#network)."""

    actors: Annotated[Count, Field(le=4096)] = 1
    """How many `train` starts, up to 256, and how many the batch is shared among.
    Default: 1 with a vector form or `deterministic`; else 1, 2, 4 or 8 to suit the cores, and for DDPG, TD3
    and SAC at most 4.
    """
    envs_per_actor: Annotated[Count, Field(le=65536)] = 1
    """Environments that each actor steps.
    Default: those of `ppo.batch_size`, or else 16 (DDPG, TD3 and SAC 4, AlphaZero 32), shared among the
    actors; for a game 64 each, or 256 of a small one.
    """
    env_workers: Annotated[Integer, Field(ge=0, le=MAX_ENV_WORKERS)] | None = None
    """[Processes](environments.md#slow-environments) that step one actor's environments; with 0 the actor
    steps them itself.
    Default: each actor times a few steps and chooses; with `deterministic` 0.
    """
    vectorize: bool = True
    """Uses the environment's own vector form if it has one. Search and `env_workers` never do."""
    deterministic: bool = False
    """See [Repeatable runs](runs.md#repeatable-runs)."""
    device: str = "auto"
    """The learner's: `cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes CUDA if present, else the CPU."""
    actor_device: str = "cpu"
    """The same for [the actors' network](networks.md#acting-on-a-gpu). `auto` takes a GPU only for an
    encoder, or for a large network and batch.
    Default varies: `auto` for [images from a vector form](sizing.md#one-machine).
    """
    learner_threads: Annotated[Count, Field(le=256)] | None = None
    """Threads of the learner's torch.
    Default: the cores that local actors leave, from 1 to 4; for DDPG, TD3 and SAC all cores, up to 4; for an
    image encoder on the CPU all cores, up to 16.
    """
    compile: CompileMode = "auto"
    """The form of the gradient step; see [The compiled step](compiled-step.md)."""
    precision: Precision = "float32"
    """For [image encoders](networks.md#images)."""

    run_dir: Annotated[str, Field(min_length=1)] = "runs"
    """Holds the [run](runs.md). In the default, the hash is of the experiment's keys as you gave them. It
    gains `-2`, `-3` and so on after [changed code or data](runs.md#changed-code).
    Default: `runs/ENV-ALGORITHM-HASH`.
    """
    init_from: Annotated[str, Field(min_length=1)] | None = None
    """A run directory or checkpoint file whose weights and normaliser a new run starts from; see
    [Runs](runs.md).
    """
    resume_changed: bool = Field(False, exclude=True)  # consent is for one command, so it is never stored
    """Resumes a run although its [code, data or `init_from` has changed](runs.md#changed-code)."""
    checkpoint_seconds: Positive = 30.0
    """Time between [checkpoints](runs.md#checkpoints)."""
    listen: str | None = None
    """`tcp://HOST:PORT`, where actors reach the learner. Port 0 takes any free one. Beyond loopback it needs
    `keys` or `insecure`.
    Default: `tcp://127.0.0.1:5555` for `learner`; none for `train`, whose own actors use a private socket.
    """
    keys: Annotated[str, Field(min_length=1)] | None = None
    """A directory from [`distrl keygen`](security.md)."""
    insecure: bool = False
    """Consent to listen beyond loopback without `keys`, and for [learner ranks](learners.md#who-can-join) to
    talk beyond it. With `keys`, actors still need theirs.
    """
    compression: Compression = "none"
    """For what actors send. Needs the `compression` extra."""
    stall_seconds: Annotated[Number, Field(ge=1, le=1e6)] = 300.0
    """After this long in one update or step, the learner's `/healthz` fails and an actor [ends
    itself](distributed.md#failures).
    """
    linger_seconds: Annotated[Number, Field(ge=0, le=1e6)] | None = None
    """How long the learner stays after the end, to tell late actors.
    Default: 5 for `learner`; 0 for `train`.
    """
    metrics_host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """Where `/metrics` and the probes bind."""
    metrics_port: Port | None = 0
    """0 takes any free port and prints it; null turns `/metrics` and the probes off."""
    actor_metrics_port: Port | None = None
    """The actors of `train` serve `/metrics` on this port and the following ones."""
    tensorboard: bool = False
    """Also writes the metrics for TensorBoard. Needs the `tensorboard` extra."""
    eval_every: Count | None = None
    """Steps between evaluations of the noise-free policy on an actor. The final policy is evaluated too.
    Default varies: for DDPG, TD3 and SAC 10,000; for a game 50,000.
    """
    eval_episodes: Annotated[Count, Field(le=10_000)] = 3
    """In each evaluation. One that confirms `stop_return` plays at least this many, and at least 20.
    Default varies: for a game 20.
    """
    eval_opponent: Annotated[str, Field(min_length=1)] | None = None
    """Any [opponent](games.md#matches). A path must be readable on the actors' machines.
    Default varies: for a game `random`.
    """
    record: Annotated[
        bool | Annotated[str, Field(min_length=1)] | None, Field(union_mode="left_to_right")
    ] = None
    """A file that the learner [records](datasets.md#recordings) the actors' episodes to; `true` is one in
    `run_dir`.
    """
    record_every: Count = 1
    """Records one episode in this many."""
    ope_dataset: Annotated[str, Field(min_length=1)] | None = None
    """Logged episodes by which [each checkpoint is judged](ope.md#during-a-run)."""
    ope_columns: dict[str, str] = Field(default_factory=dict)
    """As `--column` of `distrl ope`: `ope_columns.reward=r`."""
    ope_greedy: bool = False
    """As `--greedy` of `distrl ope`."""

    @field_validator("device", "actor_device")
    @classmethod
    def _check_device(cls, name: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", name):
            raise ValueError("should be auto, cpu, cuda, cuda:N or mps")
        return name

    @field_validator("listen")
    @classmethod
    def _check_listen(cls, text: str | None) -> str | None:
        return None if text is None else str(Address.parse(text))

    @property
    def algorithm_settings(self) -> Any:
        return getattr(self, ALGORITHMS[self.algorithm].section)

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


def config_type(algorithm: str) -> type[Config]:
    return _with_section(ALGORITHMS[algorithm].section, ALGORITHMS[algorithm].settings_type)


@functools.cache
def _with_section(name: str, settings: type[Settings]) -> type[Config]:
    section: dict[str, Any] = {name: (settings, Field(default_factory=settings))}
    return create_model("Config", __base__=Config, **section)
