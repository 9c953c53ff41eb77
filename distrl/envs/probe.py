"""Makes an environment once before a run starts, to find its spaces, masks and vector form."""

import logging
import numbers
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from gymnasium.spaces import flatdim
from gymnasium.vector import AsyncVectorEnv

from distrl.core.errors import DistrlError, InputError, blame_environment
from distrl.core.spaces import MAX_SPACE_VALUES, CentralInput, Spaces
from distrl.core.specs import MASK
from distrl.envs.batched import BatchedSimulator
from distrl.envs.groups import open_group, read_state
from distrl.envs.inspection import require_no_normalizer, time_limit
from distrl.envs.masks import MaskReader, MaskSource, find_mask, has_mask_method
from distrl.envs.nested import map_leaves, to_numpy
from distrl.envs.observations import NotBytes, ObservationReader
from distrl.envs.results import StepError, checked_reset
from distrl.envs.source import EnvSource
from distrl.envs.spaces import describe_env, describe_vector

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Probe:
    spaces: Spaces
    has_vector_form: bool
    mask_sources: tuple[MaskSource, ...]  # where it gives a mask, the preferred source first
    board_shape: tuple[int, ...] | None = None  # for a game
    observation_keys: tuple[str, ...] = ()  # of `spaces`, if they are not all
    time_limit: int | None = None  # of a single environment that declares one
    simulator_envs: int = 0  # of a batched simulator
    steps_per_second: float = 0.0  # of simulated time, or 0 if the environment does not say
    unmasked_agents: frozenset[str] = frozenset()  # whose first info has no mask
    metadata: Mapping[str, Any] = field(default_factory=dict)  # of an environment with agents

    def of_agents(self, agents: Sequence[str]) -> "Probe":
        """What it would be if the environment had only these agents, which have equal spaces."""
        spaces = self.spaces.of_agents(agents)
        has_info_mask = "info" in self.mask_sources and not self.unmasked_agents.issuperset(agents)
        found: dict[MaskSource, bool] = {"observation": spaces.has_mask_key, "info": has_info_mask}
        found["method"] = "method" in self.mask_sources
        masks = tuple(source for source, is_there in found.items() if is_there and spaces.layout.branches)
        return replace(self, spaces=spaces, mask_sources=masks)


def probe(source: EnvSource, mask_source: MaskSource | None = None, keys: Sequence[str] = ()) -> Probe:
    """`mask_source` and the observation's `keys` are those that the user chose, if any."""
    with blame_environment(source.name), closing(source.single()) as env:
        spaces, keys = _with_mask_key(partial(describe_env, env), keys, mask_source)
        board_shape = env.unwrapped.board_shape if spaces.is_game else None
        limit, rate = time_limit(env), _steps_per_second(env)
        may_have_mask = bool(spaces.layout.branches) and mask_source != "none"
        masks: tuple[MaskSource, ...] = ()
        unmasked, metadata = frozenset[str](), dict(getattr(env, "metadata", None) or {})
        if spaces.agents:
            (group := open_group(env)).reset(0)
            unmasked = frozenset(
                str(agent) for agent, info in group.infos.items() if MASK not in (info or ())
            )
            masks = ("info",) if len(unmasked) < len(group.infos) else ()
            spaces = spaces.model_copy(update={"central": _central_input(env)})
        elif may_have_mask or any(part.is_bytes for part in spaces.observation):
            observation, info = checked_reset(env.reset(seed=0))
            masks = _mask_sources(env, spaces, info) if may_have_mask else ()
            spaces = _as_observed(spaces, observation)
    if source.pickled_env:  # it may only hand out an environment that the script has made
        with blame_environment(source.name):
            source.single().close()
    used = mask_source or next(iter(masks), "none")
    has_vector_form = source.has_vector_form and _vector_form_matches(source, spaces, used, keys)
    return Probe(spaces, has_vector_form, masks, board_shape, tuple(keys), limit, 0, rate, unmasked, metadata)


def probe_simulator(
    name: str, simulator: BatchedSimulator, mask_source: MaskSource | None = None, keys: Sequence[str] = ()
) -> Probe:
    with blame_environment(name):
        _require_no_remote_normalizer(name, simulator.simulator)
        spaces, keys = _with_mask_key(partial(describe_vector, simulator), keys, mask_source)
        observations, info = simulator.reset(seed=0)
        if any(part.is_bytes for part in spaces.observation) and str(simulator.device) != "meta":
            spaces = _as_observed(spaces, to_numpy(map_leaves(lambda leaf: leaf[0], observations)))
    masks = _mask_sources(simulator, spaces, info) if spaces.layout.branches else ()
    count, rate = simulator.num_envs, _steps_per_second(simulator)
    return Probe(
        spaces, True, masks, observation_keys=tuple(keys), simulator_envs=count, steps_per_second=rate
    )


def _central_input(env: Any) -> CentralInput | None:
    """PettingZoo's `state()` raises unless an environment defines it, and so may one that it wraps."""
    with suppress(Exception):
        return CentralInput(source="state", size=len(read_state(env)))
    with suppress(ValueError):  # a space that has no flat form
        size = sum(flatdim(env.observation_space(agent)) for agent in env.possible_agents)
        return CentralInput(source="observations", size=size) if size <= MAX_SPACE_VALUES else None
    return None


def _steps_per_second(env: Any) -> float:
    """Gymnasium's environments render one frame for each step, at the rate that plays them in real time."""
    rate = (getattr(env, "metadata", None) or {}).get("render_fps")
    return float(rate) if isinstance(rate, numbers.Real) else 0.0


def _with_mask_key(
    with_keys: Callable[[Sequence[str]], Spaces], keys: Sequence[str], mask_source: MaskSource | None
) -> tuple[Spaces, Sequence[str]]:
    """Returns the spaces and their keys. Choosing keys must not let the policy take illegal actions."""
    spaces = with_keys(keys)
    if keys and spaces.layout.branches and mask_source in (None, "observation") and MASK not in keys:
        with suppress(InputError):  # there is no such key
            return with_keys([*keys, MASK]), [*keys, MASK]
    return spaces, keys


def _require_no_remote_normalizer(name: str, envs: Any) -> None:
    if isinstance(inner := getattr(envs, "unwrapped", None), AsyncVectorEnv):  # its copies are elsewhere
        with closing(inner.env_fns[0]()) as one:
            require_no_normalizer(name, one)


def _as_observed(spaces: Spaces, observation: Any) -> Spaces:
    """Corrects the space of pixels that are not bytes, as after a wrapper that scales them."""
    try:
        ObservationReader(spaces.named_parts()).listed([observation])
    except NotBytes as error:
        log.warning("The observation is flattened, which learns slowly: %s.", error)
        return spaces.without_pixels()
    except StepError:
        pass  # an actor will report it
    return spaces


def _mask_sources(env: Any, spaces: Spaces, info: dict[Any, Any]) -> tuple[MaskSource, ...]:
    found: dict[MaskSource, bool] = {
        "observation": spaces.has_mask_key,
        "info": MASK in info,
        "method": has_mask_method(env),
    }
    return tuple(source for source, is_there in found.items() if is_there)


def _vector_form_matches(
    source: EnvSource, spaces: Spaces, mask_source: MaskSource, keys: Sequence[str]
) -> bool:
    """Whether the vector form has the spaces and masks of the single form, which `eval` uses."""
    try:
        with blame_environment(source.name), closing(source.vector(2)) as envs:
            require_no_normalizer(source.name, envs)
            _require_no_remote_normalizer(source.name, envs)
            if not spaces.fit(describe_vector(envs, keys)):
                return False
            if mask_source in ("none", "method"):
                return mask_source == "none"
            masks = find_mask(mask_source, None, *to_numpy(envs.reset(seed=0)))
            return MaskReader(spaces.action).is_batch(masks, 2)
    except DistrlError:
        return False
