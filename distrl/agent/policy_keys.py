"""Works out the keys in which each of several policies differs from the rest of its config."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

from distrl.algorithms import ALGORITHMS
from distrl.config.comparison import kept_keys
from distrl.config.multi_agent import PolicySettings
from distrl.config.policies import POLICY_KEYS, assigned_agents, require_policy_keys, role_of
from distrl.config.schema import Config
from distrl.config.sources import Tree, UserConfig, flattened, merged
from distrl.core.errors import InputError
from distrl.core.spaces import Spaces
from distrl.core.specs import MASK

log = logging.getLogger(__name__)

# Gives a policy's config, from its name, its keys, and the config that it resumes or starts from.
Complete = Callable[[str, Tree, Config | None], Config]


def with_only_policy(given: UserConfig, asked: Config, spaces: Spaces) -> UserConfig:
    """If one policy is trained for all agents, its keys are simply the run's."""
    if len(asked.policies) != 1:
        return given
    ((name, settings),) = asked.policies.items()
    has_all = len(assigned_agents(asked.policies, spaces.agents)[name]) == len(spaces.agents)
    is_only_role = not settings.agents and not spaces.others and len({*map(role_of, spaces.agents)}) == 1
    if not (settings.is_trained and (has_all or (is_only_role and name not in spaces.agents))):
        return given
    require_policy_keys(name, settings.own_keys, [*POLICY_KEYS, ALGORITHMS[asked.algorithm].section])
    own = settings.own_keys | ({"init_from": settings.init_from} if settings.init_from else {})
    return replace(given, keys=merged(given.keys, own) | {"policies": {name: {"agents": settings.agents}}})


def warn_of_hidden_overrides(given: UserConfig, asked: Config) -> None:
    """A stored config lists a policy's defaults among its own keys, which a user may not know of."""
    for name, settings in asked.policies.items():
        own = flattened(settings.own_keys) if settings.is_trained else {}
        for key in given.overridden:
            hidden = [one for one in own if f"{one}.".startswith(f"{key}.") or key.startswith(f"{one}.")]
            if any(given.origin_of(f"policies.{name}.{one}") for one in hidden):
                log.warning(
                    "The policy '%s' keeps its own %s. To change it, set policies.%s.%s.",
                    name,
                    key,
                    name,
                    key,
                )


def completed_policies(asked: Tree, base: Config, origins: Mapping[str, Config], complete: Complete) -> Tree:
    """The `policies` of `base`, each with the keys that its spaces, its origin or the user make different."""
    entries = {}
    for name, settings in base.policies.items():
        try:
            own = _own_keys(name, settings, asked | {"policies": {}}, base, origins.get(name), complete)
        except InputError as error:
            raise InputError(f"For the policy '{name}': {error}") from None
        entries[name] = settings.model_dump(include=set(PolicySettings.model_fields)) | own
    return entries


def _own_keys(
    name: str, settings: PolicySettings, asked: Tree, base: Config, origin: Config | None, complete: Complete
) -> Tree:
    if settings.frozen:  # it acts as it was trained to, whatever this run's keys are
        if origin is None:
            return settings.own_keys
        names = {*POLICY_KEYS, "algorithm", ALGORITHMS[origin.algorithm].section}
        own = origin.model_dump(mode="json", include=names)
        for key in _derived(origin):
            del own[ALGORITHMS[origin.algorithm].section][key]
        is_copy = "algorithm" in settings.own_keys  # as in a stored config, perhaps of another origin
        if settings.own_keys and not is_copy:
            key = next(iter(settings.own_keys))
            raise InputError(f"it is frozen, and keeps the keys that it was trained with. Remove {key}.")
        return own
    if settings.script:
        return {MASK: complete(name, merged(asked, settings.own_keys), origin).action_mask}
    if origin and settings.init_from:  # the run's keys are meant for its other policies
        asked = merged(asked, kept_keys(origin)) | {"init_from": settings.init_from}
    elif origin and (base.init_from or origin.init_from):
        asked = merged(kept_keys(origin), asked)
    section, shared = ALGORITHMS[base.algorithm].section, base.plain()
    found = complete(name, merged(asked, settings.own_keys), origin).plain()
    if fixed := [key for key in _derived(base) if key in (settings.own_keys.get(section) or ())]:
        raise InputError(
            f"{section}.{fixed[0]} is for the whole run, and each policy gets its share. Move it there."
        )
    own = {key: found[key] for key in (*POLICY_KEYS, section) if found[key] != shared[key]}
    for key in own.keys() & {"network", section}:
        own[key] = {inner: value for inner, value in own[key].items() if value != shared[key][inner]}
    return own


def _derived(config: Config) -> Tree:
    return ALGORITHMS[config.algorithm].derived(config.algorithm_settings, 1)
