"""What a run's actors and its learner agree on: the shapes of a fragment, and how many make a batch."""

from dataclasses import replace
from typing import NamedTuple

from distrl.agent.spec import AgentSpec
from distrl.config.policies import policy_specs
from distrl.config.schema import Config
from distrl.core.errors import InputError
from distrl.core.fragment import OUTCOMES, FragmentSpec
from distrl.core.interfaces import Demand
from distrl.core.spaces import Spaces
from distrl.core.specs import ArraySpec


class RunLayout(NamedTuple):
    spec: FragmentSpec
    demand: Demand


def acts_in_lockstep(config: Config, spaces: Spaces) -> bool:
    """Whether the one policy that is trained acts for every agent at every step."""
    return not (len(config.policies) > 1 or spaces.takes_turns or config.self_play)


def run_layout(config: Config, spaces: Spaces) -> RunLayout:
    policies = policy_specs(config, spaces)
    agents = {one.name: AgentSpec(one.config, one.spaces) for one in policies if one.settings.is_trained}
    specs = {name: agent.fragment_spec for name, agent in agents.items()}
    demand, *others = (agent.algorithm.demand() for agent in agents.values())
    spec = next(iter(specs.values()))
    if any(other != demand for other in others):
        raise InputError(
            "The policies share their fragments, so they must agree on the rollout's length, the fragments "
            "in a batch and max_lag. Set those keys for the whole run, and not under `policies`."
        )
    tallies = {"matches": ArraySpec((1, config.opponents.size, 3), "float64")} if config.self_play else {}
    if len(policies) > 1:
        tallies["returns"] = ArraySpec((1, len(policies), 2), "float64")
        outcomes = {name: spec.columns[name] for name in OUTCOMES}
        spec = FragmentSpec(
            spec.length, sum(one.envs for one in specs.values()), {}, outcomes, policies=specs
        )
    return RunLayout(replace(spec, tallies=tallies), demand)
