"""Builds the connectors, views and algorithm that a complete config describes, for training and acting."""

from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import TypeAdapter, ValidationError

from distrl.agent.goal_env import GoalEnv
from distrl.agent.hindsight import build_hindsight
from distrl.algorithms import ALGORITHMS
from distrl.checkpoint.file import Checkpoint
from distrl.config.schema import Config, ViewSection
from distrl.connectors.connector import overrides
from distrl.connectors.defaults import action_pipeline, observation_pipeline
from distrl.connectors.normalize import Normalize
from distrl.connectors.pipeline import Pipeline
from distrl.connectors.views import Views
from distrl.connectors.window import Window
from distrl.core.errors import InputError, suggest
from distrl.core.fragment import Fragment, FragmentSpec
from distrl.core.goals import INFO
from distrl.core.interfaces import ActingProtocol, Task
from distrl.core.moments import Moments
from distrl.core.parameters import prefixed, section
from distrl.core.rewards import RewardScale, RewardSignal, load_scales, scales_state
from distrl.core.spaces import Spaces
from distrl.core.specs import CENTRAL, CRITIC, MASK, Arrays, Column, Columns, signal_column
from distrl.core.views import Inputs, View
from distrl.envs.reader import StepReader
from distrl.envs.script_envs import SPEC
from distrl.networks.shapes import require_fit

_FLAG = Column((), "bool")
_WRAPPER = "Do that in a Gymnasium wrapper, which is copied along with the environment."


class AgentSpec:
    """The parts of an agent, built to fit each other. It holds no network weights."""

    def __init__(
        self,
        config: Config,
        spaces: Spaces,
        slots: int | None = None,
        acting_device: str | None = None,
        with_critic: bool = True,
    ) -> None:
        """`slots` is the number of environments or agents that act at once. It defaults to an actor's.

        Only an actor gives an `acting_device`. Any other policy acts on the CPU, in float32. Without
        `with_critic`, the spaces, the reader and the connectors know nothing of `critic_keys`.
        """
        if len(config.policies) > 1:
            raise InputError(
                f"The run has the policies {', '.join(config.policies)}, and this takes one. Load it with "
                "distrl.load_policy(run, policy=NAME)."
            )
        critic = critic_columns(config, spaces)
        self.spaces = spaces = spaces if with_critic else spaces.without(config.critic_keys)
        actor_slots = config.envs_per_actor * spaces.slots_per_env
        self.slots = slots or actor_slots
        keep_images = config.network.encoder != "none"
        self.connectors = build_connectors(
            config, spaces, self.slots, keep_images, critic if with_critic else {}
        )
        self.action_connectors = action_pipeline(
            config.action_connectors,
            spaces.action,
            self.slots,
            seed=config.seed,
            unsquash=config.rescale_actions,
        )
        self.signals, self.signal_keys = _signals(config, self.connectors)
        relabels = config.hindsight and with_critic  # a policy that only acts knows nothing of it
        info_keys = self.signal_keys | {f"{INFO}{name}": name for name in config.hindsight_info if relabels}
        self.reader = StepReader(spaces, config.action_mask, info_keys, config.central_critic and with_critic)
        kind, settings, layout = ALGORITHMS[config.algorithm], config.algorithm_settings, spaces.layout
        self._step_columns: Columns = {
            **kind.columns(settings, layout, config.network),
            **dict.fromkeys(("reward", *info_keys), Column(())),
            **dict.fromkeys(("terminated", "truncated", "valid"), _FLAG),
            **({MASK: Column((sum(layout.branches),), "bool")} if self.reader.masks else {}),
        }
        self._wanted_views = _encoders_views(config) | config.views | kind.views(settings, config.network)
        viewed = {view.column or name for name, view in self._wanted_views.items()}
        self._view_scales = {name: RewardScale() for name in ("reward", *self.signal_keys) if name in viewed}
        self.goal_env, hindsight = GoalEnv(config, spaces), None
        if relabels:
            hindsight = build_hindsight(config, spaces, self.goal_env, self.connectors, self._wanted_views)
            self.connectors.allow_replacing(hindsight.columns)
        self.views = self.current_views()
        require_fit(config.network, self.views.inputs)
        if kind.searches:
            _require_searchable(config, spaces, self.views, (self.connectors, self.action_connectors))
        names, is_edited = self.connectors.names, bool(config.views or config.action_connectors or critic)
        # The networks have the same shapes, whether or not the critic will be given its input.
        extra = {CRITIC: Column((sum(one.size for one in critic.values()),))} if critic else {}
        has_raw_vector_input = names == ["preprocess"] and not is_edited
        keeps_order = {*names} <= {"channel_order", "preprocess"} and not is_edited  # of a game's vector
        task = Task(
            Inputs(self.views.inputs.acting | extra, self.views.inputs.training | extra),
            layout,
            config.network,
            self.signals,
            actor_slots,
            rescales_actions=config.rescale_actions,
            has_raw_vector_input=has_raw_vector_input,
            env_args={key: one for key, one in config.env_args.items() if key != SPEC},
            is_game=spaces.is_game,
            symmetries=spaces.symmetries if keeps_order else (),
            acting_device=acting_device or "cpu",
            acting_precision=config.precision if acting_device else "float32",
            acting_mode="eager" if config.compile == "eager" else "traced",
            hindsight=hindsight,
        )
        self.algorithm = kind(settings, task)

    def current_views(self) -> Views:
        """Bind the views to the connectors as they are now, which a user may have edited."""
        return Views(
            self._wanted_views,
            self.connectors.columns,
            self._step_columns,
            self.spaces.layout,
            self._view_scales,
        )

    @property
    def fragment_spec(self) -> FragmentSpec:
        stored = self.connectors.stored
        observations = {name: one.spec for name, one in stored.items()}
        columns = {name: one.spec for name, one in self._step_columns.items()}
        length = self.algorithm.demand().fragment_length
        return FragmentSpec(length, self.slots, observations, columns, *self.views.margins(stored))

    @property
    def running_moments(self) -> list[Moments]:
        """Those of the built-in normalisers. After changing them, load the connectors' state again."""
        return [one.moments for one in self.connectors.replayed if type(one) is Normalize]

    def remembers(self, window: Window) -> bool:
        """Whether acting keeps anything from one step of an episode to the next."""
        return window.has_past or self.connectors.carries or self.action_connectors.carries

    def learn(self, batch: Fragment) -> None:
        """Update the `statistics` from a batch."""
        self.connectors.learn(batch)
        self.learn_view_scales(batch)

    def learn_view_scales(self, batch: Fragment) -> None:
        for name, scale in self._view_scales.items():
            scale.add(batch.raw_column(name)[batch["valid"]])

    def statistics(self) -> Arrays:
        """What the connectors and views have learned, as far as acting needs it."""
        actions = prefixed("actions", self.action_connectors.state())
        return self.connectors.acting_state() | actions | scales_state(self._view_scales)

    def load_statistics(self, statistics: Arrays) -> None:
        load_scales(self._view_scales, statistics)
        self.connectors.load(statistics)
        self.action_connectors.load(section("actions", statistics))


def critic_columns(config: Config, spaces: Spaces) -> Columns:
    """Return the raw columns that only critics see."""
    central = {CENTRAL: Column((spaces.central.size,))} if config.central_critic and spaces.central else {}
    return _named_columns(config, spaces) | central


def _named_columns(config: Config, spaces: Spaces) -> Columns:
    if not (keys := config.critic_keys):
        return {}
    parts = spaces.named_parts(without_mask=config.action_mask == "observation")
    known = list(dict.fromkeys(key for part in parts.values() for key in part.keys))
    if unknown := [key for key in keys if key not in known]:
        found = f"Its keys are: {', '.join(known)}." if known else "Make it a Dict, or remove critic_keys."
        raise InputError(
            f"critic_keys names '{unknown[0]}', which the observation does not have."
            f"{suggest(unknown[0], known)} {found}"
        )
    chosen = {name: part.column for name, part in parts.items() if {*keys} & {*part.keys}}
    if not any(part.column.size for name, part in parts.items() if name not in chosen):
        raise InputError(
            "critic_keys leaves the policy no observation. Remove a key that the policy can see."
        )
    return chosen if any(column.size for column in chosen.values()) else {}


def build_connectors(
    config: Config, spaces: Spaces, slots: int, keep_images: bool, critic: Columns | None = None
) -> Pipeline:
    return observation_pipeline(
        config.connectors,
        spaces.without(config.critic_keys).columns(without_mask=config.action_mask == "observation"),
        slots,
        seed=config.seed,
        keep_images=keep_images,
        normalize=config.normalize_observations,
        clip=config.observation_clip,
        critic=critic,
    )


def _signals(config: Config, connectors: Pipeline) -> tuple[dict[str, RewardSignal], dict[str, str]]:
    """Return the settings of every reward signal, and the info key of each one that no connector makes."""
    made: dict[str, Mapping[str, object]] = {}
    for name, connector in zip(connectors.names, connectors, strict=True):
        if not isinstance(connector.signals, Mapping):
            raise InputError(
                f"The connector '{name}': `signals` should be a dict, such as {{'bonus': {{}}}}."
            )
        made |= connector.signals
    signals, keys = {}, {}
    for name in ("env", *sorted({*made, *config.rewards} - {"env"})):
        given = config.rewards.get(name, RewardSignal())
        defaults = {"weight": 1.0, "gamma": config.gamma, "episodic": True}
        try:
            chosen = {**defaults, **made.get(name, {}), **given.model_dump(exclude_none=True)}
            signals[name] = RewardSignal.model_validate(chosen)
        except (ValidationError, TypeError):
            problem = f"A connector's `signals['{name}']` should hold keys of rewards.{name}."
            raise InputError(problem) from None
        if name != "env" and name not in made:
            keys[signal_column(name)] = given.info or name
        elif given.info:
            raise InputError(f"rewards.{name} does not come from the info. Remove rewards.{name}.info.")
    return signals, keys


def _encoders_views(config: Config) -> dict[str, View]:
    """A user's encoder may ask for views in its class attribute `views`."""
    if not config.network.has_own_encoder:
        return {}
    from distrl.networks.encoders import encoder_class  # imports torch, which is slow

    views = getattr(encoder_class(config.network.encoder), "views", {})
    try:
        return TypeAdapter(ViewSection).validate_python(views)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, ("views", *problem["loc"])))
        raise InputError(
            f"The encoder '{config.network.encoder}': {key} {problem['msg'].removeprefix('Value error, ')}."
        ) from None


def load_acting(
    checkpoint: Checkpoint, slots: int, rng: np.random.Generator, with_critic: bool = False
) -> tuple[AgentSpec, ActingProtocol]:
    """Load a policy for `slots` environments or agents. If an array does not fit, name the file."""
    with checkpoint.as_file_error():
        with_critic |= ALGORITHMS[checkpoint.config.algorithm].searches  # a search asks the critic
        parts = AgentSpec(checkpoint.config, checkpoint.spaces, slots, with_critic=with_critic)
        checkpoint.require_weights(parts.views.inputs.acting)
        parts.load_statistics(checkpoint.statistics)
        acting = parts.algorithm.acting(rng)
        acting.load(checkpoint.policy)
    return parts, acting


def _require_searchable(config: Config, spaces: Spaces, views: Views, pipelines: Sequence[Pipeline]) -> None:
    name = config.algorithm
    if views.bound or config.network.memory or any(pipeline.carries for pipeline in pipelines):
        raise InputError(
            f"{name} evaluates each state alone, so it takes no views, no network.memory and no connector "
            f"that remembers. {_WRAPPER}"
        )
    if config.rewards or any(overrides(connector, "reward") for connector in pipelines[0]):
        raise InputError(
            f"{name} plans with the environment's own reward, of any scale, so it takes no `rewards` and no "
            f"connector that changes them. {_WRAPPER}"
        )
    if spaces.is_game and (config.action_mask != "observation" or config.action_connectors):
        raise InputError("A game sets its own moves. Remove action_mask and action_connectors.")
    if spaces.is_game and config.stop_return is not None:
        raise InputError("A return against itself says nothing of a player's strength. Remove stop_return.")
