"""The keys of a config."""

import functools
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
from distrl.core.settings import Count, Fraction, Integer, Number, Positive, Settings
from distrl.core.specs import MASK, UNMASKED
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
    if name in (MASK, UNMASKED) or name.startswith(STATE):
        raise ValueError("that name is reserved; give the view another, and set its `column`")
    return name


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
        *("device", "learner_threads", "compile", "precision", "run_dir", "checkpoint_seconds", "listen"),
        *("metrics_host", "metrics_port", "actor_metrics_port", "tensorboard", "eval_every", "eval_episodes"),
        *("record", "record_every", "ope_dataset", "ope_columns", "ope_greedy"),
        *("keys", "insecure", "compression", "stall_seconds", "linger_seconds"),
        *("init_from", "eval_opponent", "ddpg.replay_size", "alphazero.replay_size"),
    }
)


def experiment_keys(flattened: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flattened.items() if not MOVABLE_KEYS & {key, key.partition(".")[0]}}


class Config(Settings):
    """`config_type` adds the algorithm's own section. `resolve` fills in what is left out.

    A stored config that lacks a key takes the default written here, so these must never change.
    """

    version: Literal[1] = 1
    env: Annotated[str, Field(min_length=1)]
    env_args: dict[str, JsonValue] = Field(default_factory=dict)
    algorithm: str = "ppo"
    seed: Annotated[Integer, Field(ge=0, lt=2**63)] = 0
    steps: Count = 1_000_000
    stop_return: Number | None = None
    gamma: Fraction = 0.99
    normalize_observations: bool = True
    observation_clip: Positive = 5.0
    rescale_actions: bool = True
    action_mask: MaskSource = "none"
    connectors: Entries = []  # noqa: RUF012 (pydantic copies it)
    action_connectors: Entries = []  # noqa: RUF012
    views: ViewSection = Field(default_factory=dict)
    rewards: Annotated[dict[SignalName, Signal], Field(max_length=MAX_SIGNALS)] = Field(default_factory=dict)
    network: NetworkSettings = Field(default_factory=NetworkSettings)

    actors: Annotated[Count, Field(le=4096)] = 1
    envs_per_actor: Annotated[Count, Field(le=65536)] = 1
    vectorize: bool = True
    deterministic: bool = False
    device: str = "auto"
    learner_threads: Annotated[Count, Field(le=256)] | None = None
    compile: CompileMode = "auto"
    precision: Precision = "float32"

    run_dir: Annotated[str, Field(min_length=1)] = "runs"
    init_from: Annotated[str, Field(min_length=1)] | None = None
    checkpoint_seconds: Positive = 30.0
    listen: str | None = None
    keys: Annotated[str, Field(min_length=1)] | None = None
    insecure: bool = False
    compression: Compression = "none"
    stall_seconds: Annotated[Number, Field(ge=1, le=1e6)] = 300.0
    linger_seconds: Annotated[Number, Field(ge=0, le=1e6)] | None = None
    metrics_host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    metrics_port: Port | None = 0
    actor_metrics_port: Port | None = None
    tensorboard: bool = False
    eval_every: Count | None = None
    eval_episodes: Annotated[Count, Field(le=10_000)] = 3
    eval_opponent: Annotated[str, Field(min_length=1)] | None = None
    record: Annotated[
        bool | Annotated[str, Field(min_length=1)] | None, Field(union_mode="left_to_right")
    ] = None
    record_every: Count = 1
    ope_dataset: Annotated[str, Field(min_length=1)] | None = None
    ope_columns: dict[str, str] = Field(default_factory=dict)
    ope_greedy: bool = False

    @field_validator("device")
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


@functools.cache
def config_type(algorithm: str) -> type[Config]:
    name, settings = ALGORITHMS[algorithm].section, ALGORITHMS[algorithm].settings_type
    section: dict[str, Any] = {name: (settings, Field(default_factory=settings))}
    return create_model("Config", __base__=Config, **section)
