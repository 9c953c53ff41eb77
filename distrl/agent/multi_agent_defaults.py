"""Fills in and checks the keys for several agents: their policies, self-play and the central critic."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from distrl.algorithms import ALGORITHMS
from distrl.config.multi_agent import MAX_POLICIES, PolicySettings
from distrl.config.policies import (
    POLICY_KEYS,
    assigned_agents,
    matches,
    require_policy_keys,
    role_of,
    teams,
    trained_agents,
    trained_teams,
)
from distrl.config.schema import Config
from distrl.config.sources import Tree
from distrl.core.errors import InputError, suggest
from distrl.core.spaces import Spaces

_LARGEST_DEFAULT_CENTRAL = 2048  # values; more is likely an image, which a dense critic cannot use
_SHOWN_AGENTS = 12
_ONE_POLICY = "To let all agents share one policy, set 'policies={}'"


def multi_agent_defaults(
    asked: Config, spaces: Spaces, resumed: Config | None, is_competitive: Callable[[], bool], ranks: int
) -> Tree:
    """`policies` with every agent assigned, and the two switches. A `resumed` run keeps what it has."""
    chosen = asked.model_fields_set
    if not spaces.agents:
        used = (key for key in ("policies", "teams", "self_play", "central_critic") if getattr(asked, key))
        if key := next(used, None):
            reason = f"{asked.algorithm} plays both sides itself" if spaces.is_game else "it has only one"
            raise InputError(f"{key} is for several agents, and {reason} in env '{asked.env}'. Remove it.")
        return {}
    policies = _policies(asked, spaces, resumed)
    config, is_ppo = asked.model_copy(update={"policies": policies}), asked.algorithm == "ppo"
    if "self_play" not in chosen:
        may_compete = is_ppo and not _lockstep_keys(config, ranks) and config.stop_return is None
        competes = may_compete and not resumed and len(trained_teams(config, spaces)) > 1 and is_competitive()
        config = config.model_copy(update={"self_play": resumed.self_play if resumed else competes})
    if "central_critic" not in chosen:
        is_small = spaces.central is not None and spaces.central.size <= _LARGEST_DEFAULT_CENTRAL
        is_together = len(spaces.agents) > 1 and not (spaces.takes_turns or config.self_play)
        helps = is_ppo and is_small and is_together and not asked.demonstrations
        config = config.model_copy(update={"central_critic": resumed.central_critic if resumed else helps})
    _require_supported(config, spaces, ranks)
    return config.model_dump(mode="json", include={"policies", "self_play", "central_critic"})


def _policies(asked: Config, spaces: Spaces, resumed: Config | None) -> dict[str, PolicySettings]:
    """Empty if all agents share a policy that has no name."""
    is_chosen, had_one = "policies" in asked.model_fields_set, resumed is not None and not resumed.policies
    has_too_many_roles = not spaces.others and len(default_policies(spaces, spaces.agents)) > MAX_POLICIES
    if asked.policies or not (is_chosen or had_one or has_too_many_roles):
        return _completed(
            {name: _without_algorithm(one, asked) for name, one in asked.policies.items()}, spaces
        )
    if spaces.others:
        raise InputError(
            f"One policy cannot serve agents with different spaces: {spaces}. Remove `policies`."
        )
    return {}


def _without_algorithm(settings: PolicySettings, config: Config) -> PolicySettings:
    """A stored config names a frozen policy's algorithm, which is no key of one that is trained again."""
    if settings.frozen or settings.own_keys.get("algorithm") != config.algorithm:
        return settings
    return PolicySettings.model_validate(settings.model_dump(exclude={"algorithm"}))


def default_policies(spaces: Spaces, agents: Sequence[str]) -> dict[str, list[str]]:
    """Groups those with equal spaces and the same role. A part of a role is named after its first agent."""
    kinds = {agent: number for number, one in enumerate(spaces.by_kind()) for agent in one.agents}
    groups: dict[tuple[str, int], list[str]] = {}
    for agent in agents:
        groups.setdefault((role_of(agent), kinds[agent]), []).append(agent)
    sizes, named = Counter(map(role_of, spaces.agents)), dict[str, list[str]]()
    for (role, _), members in groups.items():
        name = (
            re.sub(r"[^A-Za-z0-9_-]+", "_", role if sizes[role] == len(members) else members[0])[:60]
            or "agent"
        )
        named[f"{name}-{len(named)}" if name in named else name] = members
    return named


def _completed(given: Mapping[str, PolicySettings], spaces: Spaces) -> dict[str, PolicySettings]:
    """The user's policies first. The agents that are left get those that they would have had anyway."""
    usual, policies = default_policies(spaces, spaces.agents), {}
    shown = [*spaces.agents[:_SHOWN_AGENTS], *["..."] * (len(spaces.agents) > _SHOWN_AGENTS)]
    known = f"Its agents are: {', '.join(shown)}."
    for name, settings in given.items():
        if not settings.agents:
            if name not in usual and name not in spaces.agents:
                raise InputError(
                    f"policies.{name} lists no agents, and the environment has none of that name."
                    f"{suggest(name, [*usual, *spaces.agents])} {known}"
                )
            settings = settings.model_copy(update={"agents": _patterns(usual.get(name, [name]), spaces)})
        for pattern in settings.agents:
            if not any(matches(agent, [pattern]) for agent in spaces.agents):
                raise InputError(
                    f"policies.{name} names '{pattern}', which is no agent of the environment. {known}"
                )
        policies[name] = settings
    taken = {agent for agents in assigned_agents(policies, spaces.agents).values() for agent in agents}
    for name, agents in default_policies(spaces, [one for one in spaces.agents if one not in taken]).items():
        if name in policies:
            raise InputError(f"No policy has the agent '{agents[0]}'. Add it to one under `policies`.")
        policies[name] = PolicySettings(agents=_patterns(agents, spaces))
    if len(policies) > MAX_POLICIES:
        raise InputError(
            f"The agents would have {len(policies)} policies; the limit is {MAX_POLICIES}. Group them under "
            f"`policies`. {_ONE_POLICY}."
        )
    for name, agents in assigned_agents(policies, spaces.agents).items():
        if not agents:
            raise InputError(
                f"policies.{name} has no agent, since earlier policies take them all. List it first."
            )
        own = spaces.of_agents(agents)
        for agent in agents[1:] if spaces.others else ():
            if (other := spaces.of_agents([agent])).model_copy(update={"agents": own.agents}) != own:
                raise InputError(
                    f"policies.{name} has '{agents[0]}' and '{agent}', whose spaces differ: "
                    f"{spaces.of_agents(agents[:1])}, and {other}. Give each a policy of its own."
                )
    return policies


def _patterns(agents: Sequence[str], spaces: Spaces) -> list[str]:
    """A wildcard if it matches just these agents, so that the config stays short."""
    wildcard = [agents[0].rstrip("0123456789") + "*"]
    is_exact = len(agents) > 1 and [one for one in spaces.agents if matches(one, wildcard)] == list(agents)
    return wildcard if is_exact else list(agents)


def _lockstep_keys(config: Config, ranks: int) -> list[str]:
    """What the config asks for that needs one policy to act for all agents at once."""
    keys = [key for key in ("record", "demonstrations", "ope_dataset", "env_workers") if getattr(config, key)]
    return keys + ["more than one learner rank"] * (ranks > 1)


def _require_supported(config: Config, spaces: Spaces, ranks: int) -> None:
    algorithm = ALGORITHMS[config.algorithm]
    for name, settings in config.policies.items():
        if not settings.frozen:
            require_policy_keys(name, settings.own_keys, [*POLICY_KEYS, algorithm.section])
        if settings.script and (settings.frozen or settings.init_from):
            raise InputError(
                f"policies.{name} is a script, which has no weights. Remove frozen and init_from."
            )
        if settings.frozen and not (settings.init_from or config.init_from):
            raise InputError(f"policies.{name} is frozen, but has no weights. Set policies.{name}.init_from.")
    if not trained_agents(config, spaces):
        raise InputError(
            "Every policy is frozen or scripted, so there is nothing to train. See `distrl eval`."
        )
    if algorithm.searches:
        raise InputError(
            f"{config.algorithm} cannot search in env '{config.env}': it needs a single agent, or a game of "
            "two players with no chance and nothing hidden. Use algorithm=ppo."
        )
    if spaces.takes_turns and algorithm.is_learner_bound:
        raise InputError(
            f"The agents of '{config.env}' take turns, which {config.algorithm} cannot learn. Use "
            "algorithm=ppo."
        )
    if config.central_critic and not spaces.central:
        raise InputError(
            f"env '{config.env}' has no state for a central critic to see. Remove central_critic."
        )
    if config.teams and (
        not all(sides := teams(config, spaces)) or sum(map(len, sides)) < len(spaces.agents)
    ):
        raise InputError(
            "teams should give each agent to one team, and each team an agent, as in [[red_*], [blue_*]]."
        )
    if config.self_play and len(trained_teams(config, spaces)) < 2:
        raise InputError("self_play needs two teams with agents that are trained. Remove it, or set `teams`.")
    if config.self_play and config.stop_return is not None:
        raise InputError("A return against itself says nothing of a player's strength. Remove stop_return.")
    is_several = len(config.policies) > 1
    keys = _lockstep_keys(config, ranks if is_several or config.self_play else 1)
    if not keys:
        return
    if is_several:
        fix = "" if spaces.others or spaces.takes_turns else f" {_ONE_POLICY}."
        raise InputError(f"A run with several policies cannot have {keys[0]}. Leave that out.{fix}")
    if spaces.takes_turns and not config.self_play:
        raise InputError(f"A run with agents that take turns cannot have {keys[0]}. Leave that out.")
    if config.self_play:
        raise InputError(
            f"A run with self_play cannot have {keys[0]}. Leave that out, or set self_play=false."
        )
