"""Takes a complete config apart into its policies, each with a config and spaces as if it were alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from distrl.algorithms import ALGORITHMS
from distrl.config.multi_agent import PolicySettings
from distrl.config.schema import Config
from distrl.config.sources import Tree, UserConfig
from distrl.config.validation import validate
from distrl.core.errors import InputError, suggest
from distrl.core.spaces import Spaces
from distrl.core.specs import Arrays

# What a policy may set for itself, besides the algorithm's section.
POLICY_KEYS = (
    *("network", "connectors", "action_connectors", "views", "rewards", "gamma", "critic_keys"),
    *("central_critic", "normalize_observations", "observation_clip", "rescale_actions", "action_mask"),
    "refuse_late_mask",
)


@dataclass(frozen=True)
class PolicySpec:
    name: str  # empty for the only policy of a run that names none
    prefix: str  # of its arrays among those of the whole run
    config: Config
    spaces: Spaces  # with its own agents alone
    settings: PolicySettings

    def own_arrays(self, arrays: Arrays) -> Arrays:
        return {
            name.removeprefix(self.prefix): one
            for name, one in arrays.items()
            if name.startswith(self.prefix)
        }


def policy_specs(config: Config, spaces: Spaces) -> list[PolicySpec]:
    if len(config.policies) < 2:
        return [PolicySpec(next(iter(config.policies), ""), "", config, spaces, PolicySettings())]
    agents = assigned_agents(config.policies, spaces.agents)
    trained = sum(len(agents[name]) for name, one in config.policies.items() if one.is_trained)
    algorithm, specs = ALGORITHMS[config.algorithm], []
    # A batch has as many fragments for each policy, and so it has that policy's share of the steps.
    fragments = algorithm.total_envs(config.algorithm_settings) / (config.envs_per_actor * max(trained, 1))
    for number, name in enumerate(agents):
        settings = config.policies[name]
        if not agents[name]:
            raise InputError(f"policies.{name} has none of the environment's agents.")
        keys: Tree = policy_keys(config, name) | {"seed": (config.seed + number) % 2**63}
        if settings.is_trained:
            slots = max(round(fragments), 1) * config.envs_per_actor * len(agents[name])
            keys[algorithm.section] |= algorithm.derived(config.algorithm_settings, slots)
        own = validate(UserConfig(keys, f"policies.{name}"))
        specs.append(PolicySpec(name, f"policies/{name}/", own, spaces.of_agents(agents[name]), settings))
    return specs


def policy_keys(config: Config, name: str) -> Tree:
    """The keys of one of several policies. Each of its own replaces the config's, or one in a section."""
    settings, keys, section = config.policies[name], config.plain(), ALGORITHMS[config.algorithm].section
    own = settings.own_keys
    if settings.frozen and "algorithm" in own:  # it has the section that it was trained with
        del keys[section]
        allowed = [*POLICY_KEYS, "algorithm", *(key for key in own if key not in Config.model_fields)]
    else:
        allowed = [*POLICY_KEYS, section]
    require_policy_keys(name, own, allowed)
    for key, value in own.items():
        is_section = key in ("network", section) and key in keys and isinstance(value, dict)
        keys[key] = keys[key] | value if is_section else value
    return keys | {"policies": {}, "init_from": settings.init_from or config.init_from}


def require_policy_keys(name: str, own: Mapping[str, Any], allowed: Sequence[str]) -> None:
    known = [*PolicySettings.model_fields, *allowed]
    if unknown := [key for key in own if key not in allowed]:
        raise InputError(
            f"unknown key 'policies.{name}.{unknown[0]}'.{suggest(unknown[0], known)} The keys there are: "
            f"{', '.join(known)}."
        )


def assigned_agents(policies: Mapping[str, PolicySettings], agents: Sequence[str]) -> dict[str, list[str]]:
    """The agents of each policy. One that several match belongs to the first.

    The result is in the order of the environment's agents, so that nothing stored depends on the config's.
    """
    assigned: dict[str, list[str]] = {}
    for agent in agents:
        if (
            name := next((key for key, one in policies.items() if matches(agent, one.agents)), None)
        ) is not None:
            assigned.setdefault(name, []).append(agent)
    return assigned | {name: [] for name in policies if name not in assigned}


def matches(agent: str, patterns: Sequence[str]) -> bool:
    return agent in patterns or any(fnmatchcase(agent, one) for one in patterns if "*" in one or "?" in one)


def role_of(agent: str) -> str:
    """Its name without the number at its end."""
    return agent.rstrip("0123456789").rstrip("_-. ")


def teams(config: Config, spaces: Spaces) -> list[list[str]]:
    """The agents of each side of a competition: those of one role, or if all have the same, each alone."""
    if config.teams:
        listed = {str(number): PolicySettings(agents=one) for number, one in enumerate(config.teams)}
        return list(assigned_agents(listed, spaces.agents).values())
    by_role: dict[str, list[str]] = {}
    for agent in spaces.agents:
        by_role.setdefault(role_of(agent), []).append(agent)
    return list(by_role.values()) if len(by_role) > 1 else [[agent] for agent in spaces.agents]


def trained_agents(config: Config, spaces: Spaces) -> set[str]:
    if not config.policies:
        return set(spaces.agents)
    assigned = assigned_agents(config.policies, spaces.agents)
    return {agent for name, one in config.policies.items() if one.is_trained for agent in assigned[name]}


def trained_teams(config: Config, spaces: Spaces) -> list[list[str]]:
    trained = trained_agents(config, spaces)
    return [team for team in teams(config, spaces) if not trained.isdisjoint(team)]
