"""The top-level keys of a config, with their types and defaults."""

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
from distrl.config.multi_agent import MAX_POLICIES, OpponentSettings, Patterns, PolicyName, PolicySettings
from distrl.core.arguments import encoded, exact_copy, within_limit
from distrl.core.entries import joined, split
from distrl.core.interfaces import CompileMode, Precision
from distrl.core.rewards import MAX_SIGNALS, RewardSignal, SignalName
from distrl.core.settings import Arguments, Count, Fraction, Integer, Number, Positive, Settings
from distrl.core.specs import MASK
from distrl.core.views import View
from distrl.envs.masks import MaskSource
from distrl.envs.wrappers import EXAMPLE
from distrl.networks.settings import NetworkSettings
from distrl.networks.shapes import STATE
from distrl.transport.address import Address
from distrl.transport.compression import Compression

MAX_ENV_WORKERS = 512
MAX_HINDSIGHT_INFO = 64


def _read_entries(value: Any) -> Any:
    """Accept a single entry in place of a list."""
    return [] if value is None else [value] if isinstance(value, str | dict) else value


def _check_entry(entry: Any) -> Any:
    split(entry)
    return TypeAdapter(JsonValue).validate_python(entry)


def _check_wrapper(entry: Any) -> Any:
    """Its arguments keep their Python types, like `env_args`, but stay encoded."""
    name, arguments = split(entry, EXAMPLE)
    return joined(name, encoded(within_limit({str(key): exact_copy(one) for key, one in arguments.items()})))


def _drop_nulls(views: Any) -> Any:
    """An override of null removes a preset's view."""
    return {name: one for name, one in views.items() if one is not None} if isinstance(views, dict) else views


def _check_view_name(name: str) -> str:
    if name == MASK or name.startswith(STATE):
        raise ValueError("that name is reserved; give the view another, and set its `column`")
    return name


Text = Annotated[str, Field(min_length=1)]
Port = Annotated[Integer, Field(ge=0, le=65535)]
Entries = Annotated[
    list[Annotated[Any, AfterValidator(_check_entry)]],
    Field(max_length=64),
    BeforeValidator(_read_entries),
]
Wrappers = Annotated[
    list[Annotated[Any, AfterValidator(_check_wrapper)]],
    Field(max_length=64),
    BeforeValidator(_read_entries),
]
ObservationKeys = Annotated[list[Text], Field(max_length=64), BeforeValidator(_read_entries)]
ViewSection = Annotated[
    dict[Annotated[str, AfterValidator(_check_view_name)], View],
    Field(max_length=64),
    BeforeValidator(_drop_nulls),
]

# These keys may change when a run is resumed. All others define the experiment.
MOVABLE_KEYS = frozenset(
    {
        *("version", "steps", "stop_return", "actors", "envs_per_actor", "vectorize", "deterministic"),
        *("env_workers", "spread_episodes", "device", "actor_device", "learner_threads", "compile"),
        *("precision", "run_dir", "checkpoint_seconds", "keep_every", "listen"),
        *("metrics_host", "metrics_port", "actor_metrics_port", "tensorboard", "eval_every", "eval_episodes"),
        *("record", "record_every", "ope_dataset", "ope_columns", "ope_greedy"),
        *("keys", "insecure", "compression", "stall_seconds", "linger_seconds"),
        *("init_from", "demonstrations", "resume_changed", "eval_opponent", "refuse_late_mask"),
        *("dqn.replay_size", "ddpg.replay_size", "alphazero.replay_size"),
    }
)


def experiment_keys(flat: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flat.items() if not MOVABLE_KEYS & {key, key.partition(".")[0]}}


def naming_keys(flat: dict[str, Any]) -> dict[str, Any]:
    """The keys that a default `run_dir` depends on."""
    paths = {
        key: os.path.normpath(str(flat[key])) for key in ("init_from", "demonstrations") if flat.get(key)
    }
    return experiment_keys(flat) | paths


class Config(Settings):
    """A run's settings. `config_type` adds the algorithm's section, and `Request` fills in what is left out.

    A stored config that lacks a key gets the default written here, so these defaults must never change. The
    exception is `version`, which every stored config has.
    """

    version: Literal[1, 2] = 2
    """The version of the config format."""
    env: Text
    """The environment to train on: a Gymnasium id, `module:Id-v0`, `module:callable`, a simulator's task or a
    game. From Python, it can also be a callable that returns an environment. See
    [Environments](environments.md) and [Batched simulators](simulators.md).
    """
    env_args: Arguments = Field(default_factory=dict)
    """Keyword [arguments](environments.md#arguments) that are passed to `env`."""
    wrappers: Wrappers = []  # noqa: RUF012 (pydantic copies it)
    """The [wrappers](environments.md#wrappers) around each environment, innermost first. Each is
    `module:Class` or `{module:Class: {argument: value}}`. From Python, it can also be a class or a callable.
    """
    observation_keys: ObservationKeys = []  # noqa: RUF012
    """The [keys of a Dict observation](environments.md#choosing-keys) that are used. `critic_keys` and the
    key of an action mask are added to them.
    Default: all.
    """
    algorithm: str = "ppo"
    """One of the built-in [algorithms](algorithms.md) `ppo`, `dqn`, `ddpg`, `td3`, `sac` and `alphazero`, or
    [your own](new-algorithm.md) as `module:Class`.
    Default varies: `alphazero` for [a game](games.md) that it can search; with `hindsight`, `dqn` for
    discrete actions and otherwise `sac`.
    """
    seed: Annotated[Integer, Field(ge=0, lt=2**63)] = 0
    """The seed for the initial weights, the environments and all sampling."""
    steps: Annotated[Integer, Field(ge=0, le=10**15)] = 1_000_000
    """The number of environment steps to train for, over all actors. The run ends with the batch that reaches
    it. With 0, it only clones its `demonstrations`.
    Default varies: 200,000 for AlphaZero with one player; more for a large [batched
    simulator](simulators.md#the-number-of-environments-and-the-device).
    """
    stop_return: Number | None = None
    """Ends the run early once [an evaluation confirms](runs.md#stopping-at-a-return) this return."""
    gamma: Fraction = 0.99
    """The discount factor.
    Default varies: 1 for AlphaZero; 0.98 with `hindsight`; for PPO [up to
    0.995](ppo.md#defaults-for-small-tasks), to suit the time limit.
    """
    normalize_observations: bool = True
    """Standardises vector observations, and images without a bound, by their running mean and variance.
    Default varies: false if the space is all Discrete or MultiDiscrete, or belongs to a built-in game.
    """
    observation_clip: Positive = 5.0
    """Normalised observations are clipped to plus and minus this value."""
    critic_keys: ObservationKeys = []  # noqa: RUF012
    """The keys of a Dict observation that [only critics see](networks.md#what-only-the-critic-sees). A loaded
    or exported policy does without them.
    Default: the key `critic` and those that start with `privileged`, if there are others.
    """
    rescale_actions: bool = True
    """Maps the policy's range [-1, 1] onto the bounds of a Box. Actions are clipped to the bounds either way.
    """
    action_mask: MaskSource = "none"
    """Where to find the [mask](environments.md#masks) of legal actions.
    Default: wherever one is found.
    """
    refuse_late_mask: bool = False
    """Stops the run if a step's info has a mask although the first reset gave none.
    Default: true for discrete actions, unless a mask is found or `action_mask` is set.
    """
    connectors: Entries = []  # noqa: RUF012
    """The [connectors](connectors.md) that transform observations and rewards, in order."""
    action_connectors: Entries = []  # noqa: RUF012
    """The [connectors](connectors.md) that transform actions, in order."""
    views: ViewSection = Field(default_factory=dict)
    """Extra inputs for the network, by name. Each is a [column shifted in time](#views)."""
    rewards: Annotated[dict[SignalName, RewardSignal], Field(max_length=MAX_SIGNALS)] = Field(
        default_factory=dict
    )
    """The [reward signals](#rewards) to train on, by name."""
    network: NetworkSettings = Field(default_factory=NetworkSettings)
    """The [architecture](#network) of the networks."""
    policies: Annotated[dict[PolicyName, PolicySettings], Field(max_length=MAX_POLICIES)] = Field(
        default_factory=dict
    )
    """The [policies](#policies) of an environment's agents, by name. With `{}`, all agents share one.
    Default: agents with equal spaces and the same name, up to a number at its end, share a policy.
    """
    central_critic: bool = False
    """Gives each critic the environment's `state()`, or else [all agents'
    observations](agents.md#a-central-critic).
    Default varies: true for PPO with agents that act at once, without `self_play` or `demonstrations`, if
    that is at most 2,048 values.
    """
    self_play: bool = False
    """Trains against [a pool of past versions](self-play.md).
    Default varies: true for PPO in a [competitive](self-play.md#what-counts-as-competitive) environment.
    """
    opponents: OpponentSettings = Field(default_factory=OpponentSettings)
    """The [pool](#opponents) of `self_play`."""
    teams: Annotated[list[Patterns], Field(max_length=MAX_POLICIES)] = []  # noqa: RUF012
    """The agents of each side in `self_play` and in matches, as in `[[red_*], [blue_*]]`.
    Default: those with the same name up to a number, or if all have that name, each agent alone.
    """
    hindsight: bool = False
    """Also learns from [goals that an episode achieved](hindsight.md) in place of the one that it was given.
    The environment needs `achieved_goal`, `desired_goal` and `compute_reward`.
    """
    hindsight_share: Annotated[Positive, Field(le=1)] = 0.8
    """The share of each batch whose steps get such a goal."""
    hindsight_info: Annotated[
        list[Annotated[Text, Field(max_length=100)]],
        Field(max_length=MAX_HINDSIGHT_INFO),
        BeforeValidator(_read_entries),
    ] = []  # noqa: RUF012
    """The [keys of a step's info](hindsight.md#rewards-that-read-the-info) that `compute_reward` and
    `compute_terminated` get. Those that they read in a few trial steps are added to the list.
    """
    demonstrations: Text | None = None
    """A [dataset](datasets.md) of good episodes. The run starts by cloning them, and an algorithm with a
    replay also mixes them into its batches.
    """
    demonstration_columns: dict[str, str] = Field(default_factory=dict)
    """Names the columns of `demonstrations`, like `--column` of `distrl ope`. An example is
    `demonstration_columns.reward=r`.
    """
    demonstration_share: Annotated[Number, Field(ge=0, lt=1)] = 0.5
    """The share of each batch that an algorithm with a replay draws from `demonstrations`."""
    cloning_updates: Annotated[Integer, Field(ge=0, le=10**9)] | None = None
    """The number of gradient updates in which a new run clones its `demonstrations`.
    Default: one for every 10 of their steps, but at least 2,000 and at most 100,000.
    """

    actors: Annotated[Count, Field(le=4096)] = 1
    """The number of actors that share the batch. `train` starts this many, up to 256.
    Default: 1 with a vector environment or `deterministic`; otherwise 1, 2, 4 or 8 to suit the cores, and at
    most 4 for DQN, DDPG, TD3 and SAC; with a batched simulator, one for each learner rank.
    """
    envs_per_actor: Annotated[Count, Field(le=65536)] = 1
    """The number of environments that each actor steps.
    Default: the actors share as many as `ppo.batch_size` needs, or else 16 (8 for DQN, 4 for DDPG, TD3 and
    SAC, 32 for AlphaZero); for a game, each has 64, or 256 if the game is small. A batched simulator has
    [rules of its own](simulators.md#the-number-of-environments-and-the-device).
    """
    env_workers: Annotated[Integer, Field(ge=0, le=MAX_ENV_WORKERS)] | None = None
    """The number of [worker processes](environments.md#slow-environments) that step one actor's environments.
    With 0, the actor steps them itself.
    Default: each actor times a few steps and chooses; 0 with `deterministic`.
    """
    vectorize: bool = True
    """Uses the environment's own vector implementation if it has one. Tree search and `env_workers` never use
    it.
    """
    spread_episodes: bool = True
    """Starts each environment of a [batched simulator](simulators.md#episodes) at a random step of its time
    limit, so that their episodes do not all end at once. It has no effect with `record`.
    """
    deterministic: bool = False
    """Makes the run [repeatable](runs.md#repeatable-runs)."""
    device: str = "auto"
    """The learner's device: `cpu`, `cuda`, `cuda:N` or `mps`. `auto` uses CUDA if it is present, but keeps
    [small networks](gpu.md#choosing-the-device) on the CPU, unless the simulator is on a GPU.
    """
    actor_device: str = "cpu"
    """The device for [the actors' network](networks.md#acting-on-a-gpu), with the same choices as `device`.
    `auto` uses a GPU only for an encoder, or for a large network and batch.
    Default varies: `auto` for [images from a vector environment](sizing.md#one-machine).
    """
    learner_threads: Annotated[Count, Field(le=256)] | None = None
    """The number of threads that torch uses in the learner.
    Default: the cores that local actors leave free, from 1 to 4; all cores up to 4 for DQN, DDPG, TD3 and
    SAC; all cores up to 16 for an image encoder on the CPU. With the encoder `grid`, those four algorithms
    take only the free cores.
    """
    compile: CompileMode = "auto"
    """How the gradient step is compiled. See [The compiled step](compiled-step.md)."""
    precision: Precision = "float32"
    """The floating-point precision of [image encoders](networks.md#images)."""

    run_dir: Text = "runs"
    """The directory that holds the [run](runs.md). In the default name, HASH depends on the experiment's keys
    as you gave them, and `-2`, `-3` and so on are added after [code or data has
    changed](runs.md#changed-code).
    Default: `runs/ENV-ALGORITHM-HASH`.
    """
    init_from: Text | None = None
    """A run directory, one of its checkpoints as in `RUN_DIR:best`, or a checkpoint file. A new run starts
    from its weights and normaliser. See [Runs](runs.md#starting-from-another-run).
    """
    resume_changed: bool = Field(False, exclude=True)  # consent is for one command, so it is never stored
    """Lets a resumed run [change its learning rate and the like](runs.md#changing-settings), or go on
    although its [code, data or `init_from` has changed](runs.md#changed-code).
    """
    checkpoint_seconds: Positive = 30.0
    """The time between [checkpoints](runs.md#checkpoints)."""
    keep_every: Count | None = None
    """Keeps a [checkpoint](runs.md#checkpoints) for good each time this many steps have passed."""
    listen: str | None = None
    """The address where actors reach the learner, as `tcp://HOST:PORT`. Port 0 picks a free port. An address
    beyond loopback needs `keys` or `insecure`.
    Default: `tcp://127.0.0.1:5555` for `learner`; none for `train`, whose own actors use a private socket.
    """
    keys: Text | None = None
    """A directory of keys from [`distrl keygen`](security.md). They encrypt the connections, and admit only
    listed actors.
    """
    insecure: bool = False
    """Allows the learner to listen beyond loopback without `keys`, and [learner
    ranks](learners.md#who-can-join) to communicate beyond it. If `keys` is set, actors still need theirs.
    """
    compression: Compression = "none"
    """How actors compress what they send. This needs the `compression` extra."""
    stall_seconds: Annotated[Number, Field(ge=1, le=1e6)] = 300.0
    """If one update takes this long, the learner's `/healthz` fails. If one step takes this long, the actor
    [exits](distributed.md#failures).
    """
    linger_seconds: Annotated[Number, Field(ge=0, le=1e6)] | None = None
    """How long the learner keeps listening after the run ends, to tell actors that connect late.
    Default: 5 for `learner`; 0 for `train`.
    """
    metrics_host: Text = "127.0.0.1"
    """The address on which `/metrics` and the health probes are served."""
    metrics_port: Port | None = 0
    """The port of the learner's `/metrics` and health probes. 0 picks a free port and prints it, and null
    turns them off.
    """
    actor_metrics_port: Port | None = None
    """The actors that `train` starts serve `/metrics` on consecutive ports, beginning with this one."""
    tensorboard: bool = False
    """Also writes the metrics for TensorBoard. This needs the `tensorboard` extra."""
    eval_every: Count | None = None
    """The number of steps between evaluations of the noise-free policy on an actor. The final policy is
    evaluated too.
    Default varies: 10,000 for DQN, DDPG, TD3 and SAC, except with a batched simulator; 50,000 for a game and
    with `self_play`.
    """
    eval_episodes: Annotated[Count, Field(le=10_000)] = 3
    """The number of episodes in each evaluation. An evaluation that confirms `stop_return` plays at least
    this many, and at least 20.
    Default varies: 20 for a game, and with `self_play` or `hindsight`.
    """
    eval_opponent: Text | None = None
    """The [opponent](games.md#matches) in a game's evaluations. If it is a path, the actors' machines must be
    able to read it.
    Default varies: `random` for a game and with `self_play`.
    """
    record: Annotated[bool | Text | None, Field(union_mode="left_to_right")] = None
    """A file to which the learner [records](datasets.md#recordings) the actors' episodes. With `true`, the
    file is in `run_dir`.
    """
    record_every: Count = 1
    """Records only one episode in this many."""
    ope_dataset: Text | None = None
    """A dataset of logged episodes, from which [each checkpoint's value is estimated](ope.md#during-a-run).
    """
    ope_columns: dict[str, str] = Field(default_factory=dict)
    """Names the columns of `ope_dataset`, like `--column` of `distrl ope`. An example is
    `ope_columns.reward=r`.
    """
    ope_greedy: bool = False
    """Estimates the value of the noise-free policy, like `--greedy` of `distrl ope`."""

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
