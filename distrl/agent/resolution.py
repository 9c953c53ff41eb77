"""Completes a user's config with defaults from the environment, the machine and any run being resumed."""

import contextlib
import functools
import hashlib
import json
import logging
import math
import os
import re
import weakref
from collections.abc import Collection, Mapping
from dataclasses import replace

from distrl.agent import checks, hindsight, provenance, simulator_defaults
from distrl.agent.code_digest import code_digest
from distrl.agent.defaults import env_defaults
from distrl.agent.multi_agent_defaults import multi_agent_defaults
from distrl.agent.policy_keys import completed_policies, warn_of_hidden_overrides, with_only_policy
from distrl.agent.ppo_defaults import self_play_envs
from distrl.agent.random_play import is_competitive
from distrl.agent.sac_defaults import sac_defaults
from distrl.algorithms import ALGORITHMS
from distrl.checkpoint.file import Checkpoint
from distrl.config.comparison import experiment_changes, kept_keys, kept_settings, stored_defaults
from distrl.config.policies import assigned_agents, policy_specs
from distrl.config.schema import Config, naming_keys
from distrl.config.sources import Tree, UserConfig, flattened, merged, relocated
from distrl.config.validation import validate
from distrl.core.arguments import as_plain_json
from distrl.core.errors import InputError
from distrl.core.machine import usable_cores
from distrl.core.script_code import SCRIPT_PREFIX
from distrl.core.signatures import match_types
from distrl.core.spaces import Spaces
from distrl.core.specs import MASK
from distrl.envs.batched import BatchedSimulator
from distrl.envs.opening import open_simulator
from distrl.envs.probe import Probe, probe, probe_simulator
from distrl.envs.script_envs import SPEC, find_pickled_env
from distrl.envs.seeding import seeded
from distrl.envs.source import EnvSource

log = logging.getLogger(__name__)

_MAX_GPU_ACTORS = 4  # each has a CUDA context of its own
_SEARCH, _CENTRAL = "alphazero", "central_critic"
_MAX_CHANGES = 5  # listed in a message


class Request:
    """A user's config, checked against its environment before anything starts.

    `new_run` is the complete config for a new run. `resumed` and `started_from` complete it for a run that
    resumes, or that starts from another run's weights.

    A batched simulator is built with its final number of environments, and stays open as `simulator` until
    the request is closed or dropped. `is_resident` says whether its actor can run in the learner's process.
    """

    def __init__(
        self,
        given: UserConfig,
        ranks: int = 1,
        rank: int = 0,
        local_rank: int = 0,
        local_actors: bool = False,
    ) -> None:
        self._ranks, self._rank, self._local_rank = ranks, rank, local_rank if ranks > 1 else None
        self._min_actors = 1 << (ranks - 1).bit_length()
        self.simulator: BatchedSimulator | None = None
        with contextlib.ExitStack() as resources:
            self._complete(given, resources)
            self._release = weakref.finalize(self, resources.pop_all().close)
        has_tensors = self.simulator is not None and self.simulator.device is not None
        self.is_resident = (
            has_tensors and local_actors and not self.new_run.listen and self.new_run.actors == ranks
        )

    def close(self) -> None:
        """Let go of the simulator. The other attributes, and `resumed` and `started_from`, still work."""
        self.simulator = None
        self._release()

    def _complete(self, given: UserConfig, resources: contextlib.ExitStack) -> None:
        # AlphaZero is a game's default, so a game's config may have its section without naming it.
        is_implied = "algorithm" not in given.keys and ALGORITHMS[_SEARCH].section in given.keys
        asked = validate(_with_algorithm(given, _SEARCH) if is_implied else given)
        checks.require_safe_listening(asked)
        with contextlib.chdir(os.getcwd()):  # an environment that changes directory must not move run_dir
            as_read, given = asked, _with_matched_types(given, asked)
            asked = validate(_with_algorithm(given, _SEARCH) if is_implied else given)
            source = EnvSource.of(asked)
            self._probe = self._try_environment(given, asked, source, resources)
        algorithm = ALGORITHMS[asked.algorithm]
        is_chosen = "algorithm" in given.keys or algorithm.section in given.keys
        is_for_agents = asked.policies or asked.self_play
        if self._probe.spaces.is_game and (algorithm.searches or not (is_chosen or is_for_agents)):
            given = _with_algorithm(given, asked.algorithm if algorithm.searches else _SEARCH)
        elif self._probe.spaces.is_game:
            self._probe = replace(self._probe, spaces=self._probe.spaces.with_players())
        elif asked.hindsight and not is_chosen:
            given = _with_algorithm(given, hindsight.default_algorithm(self._probe.spaces))
        self.spaces = self._probe.spaces
        self._is_competitive = functools.cache(functools.partial(is_competitive, source, self._probe))
        given = with_only_policy(given, asked, self.spaces)
        self._given, self._asked = given, (asked := validate(given))
        hindsight.require_goals(asked, self.spaces)
        self._hindsight_info = asked.hindsight_info
        self.code_digest = code_digest(asked, source)
        is_named = "run_dir" in given.keys
        self.run_dir = os.path.expanduser(asked.run_dir) if is_named else self._find_run_dir(as_read)
        self._algorithm = ALGORITHMS[asked.algorithm]
        checks.require_usable_workers(asked, source)
        self._vectorize = self._probe.has_vector_form and not _needs_single(asked)
        if source.is_simulator and asked.wrappers and asked.vectorize:
            log.warning(
                "`wrappers` go around single environments, so '%s' is not stepped as a batch, which is "
                "slower. Connectors and views keep its speed. To accept that, set vectorize=false.",
                asked.env,
            )
        self.new_run = self._resolve({}, None, {})
        if asked.hindsight:  # its trial steps need the mask and the keys that have just been found
            with contextlib.chdir(os.getcwd()):
                self._hindsight_info = hindsight.find_info_names(self.new_run, self.spaces)
            self.new_run = self._resolve({}, None, {})
        checks.require_installed(asked)
        warn_of_hidden_overrides(given, asked)
        with contextlib.chdir(os.getcwd()):
            if self._algorithm.searches:
                checks.require_searchable_env(self.new_run, self.spaces)
            checks.require_known_opponent(asked, self.spaces)

    def _try_environment(
        self, given: UserConfig, asked: Config, source: EnvSource, resources: contextlib.ExitStack
    ) -> Probe:
        actors = asked.actors if "actors" in given.keys else self._ranks
        count = simulator_defaults.num_envs(asked, source, actors)
        mask = asked.action_mask if MASK in given.keys else None
        keys = asked.observation_keys and list(dict.fromkeys([*asked.observation_keys, *asked.critic_keys]))
        with seeded((asked.seed + self._rank) % 2**63):  # a simulator may draw its terrain as it is built
            opened = open_simulator(
                source, count, asked.device, local_rank=self._local_rank, needs_single=_needs_single(asked)
            )
            if simulator := resources.enter_context(opened):
                checks.require_usable_simulator(asked, simulator.num_envs, "envs_per_actor" in given.keys)
                self.simulator = simulator
                return probe_simulator(asked.env, simulator, mask, keys)
        return probe(source, mask, keys)

    def require_startable(self) -> None:
        """Run the checks that apply to a new run, but must not stop a stored run from resuming."""
        with contextlib.chdir(os.getcwd()):
            checks.require_known_signals(self.new_run, self._probe)

    def resumed(self, stored: Config, stored_spaces: Spaces, changed: Collection[str] = ()) -> Config:
        """Complete the config for resuming. Refuse it if it is not the `stored` experiment.

        Adjustable keys may differ, and the caller checks those. `changed` are the ones that did before.
        """
        inherited = {}
        if stored.algorithm == self._asked.algorithm:
            names = self._algorithm.derived(stored.algorithm_settings, 1)
            if self._probe.simulator_envs:
                names |= self._algorithm.batched_defaults(self._probe.simulator_envs)
            inherited = {name: getattr(stored.algorithm_settings, name) for name in names}
            inherited |= kept_settings(stored, changed, self._asked.resume_changed)
        if provenance.has_moved_to_a_module(stored, self._asked):
            stored = stored.model_copy(update={"env": self._asked.env})
        if stored.version == 1:
            stored = _with_exact_arguments(stored, self._asked)
        kept = kept_keys(stored) if stored.init_from and stored.algorithm == self._asked.algorithm else {}
        is_same_env = stored.env == self._asked.env
        own = {
            one.name: one.config for one in policy_specs(stored, stored_spaces) if one.prefix and is_same_env
        }
        config = self._resolve(inherited, stored if is_same_env else None, kept, True, own)
        changes = experiment_changes(stored, config)
        if not changes and not stored_spaces.fit(self.spaces):
            changes = [f"the environment's spaces have changed: it had {stored_spaces}, now {self.spaces}"]
        before, now = (assigned_agents(one.policies, self.spaces.agents) for one in (stored, config))
        if not changes and before != now:
            changes = ["the order of `policies` gives an agent to another policy"]
        if (more := len(changes) - _MAX_CHANGES) > 0:
            changes[_MAX_CHANGES:] = [f"and {more:,} more"]
        if changes:
            raise InputError(
                f"{self.run_dir} holds a different experiment: {'; '.join(changes)}. Choose another run_dir, "
                f"or resume that one with `distrl train {os.path.join(self.run_dir, 'config.yaml')}`. "
                f"To start a new run from its weights, add init_from={self.run_dir}."
            )
        _require_own_recording(config, stored)
        if config.init_from and not stored.init_from:
            raise InputError(
                f"init_from starts a new run, but {config.run_dir} already holds one. Choose another "
                "run_dir, or remove init_from to resume."
            )
        return config.model_copy(update={"init_from": stored.init_from})

    def changes(self, stored: Checkpoint) -> list[str]:
        """Describe how the code, the data or `init_from` differ from those of a stored run."""
        return provenance.changes(self._asked, self.code_digest, stored)

    def started_from(self, old: Config) -> Config:
        """Complete the config for a run that starts from the weights of `old`, with the same algorithm."""
        can_keep_mask = old.action_mask in ("none", *self._probe.mask_sources)
        return self._resolve({}, old if can_keep_mask else None, kept_keys(old))

    def policies_started_from(self, origins: Mapping[str, Config]) -> Config:
        """Complete the config for a run of several policies, of which some start from these others."""
        return self._resolve({}, None, {}, origins=origins)

    def _resolve(
        self,
        inherited: Tree,
        stored: Config | None,
        kept: Tree,
        resumes: bool = False,
        origins: Mapping[str, Config] = {},
    ) -> Config:
        """Fill in every default.

        `inherited` has a resumed run's derived algorithm settings, and `stored` supplies its mask and
        encoder. `kept` keys count as the user's, unless the user sets them. A run that `resumes` also keeps
        the defaults that it started with. `origins` is like `stored` for each of several policies.
        """
        given, section = self._given.keys, self._algorithm.section
        empty_sections = {key for key in (section, "network", "opponents") if given.get(key) is None}
        asked = merged(kept, {key: value for key, value in given.items() if key not in empty_sections})
        config = self._validate(asked) if kept else self._asked
        with contextlib.chdir(os.getcwd()):
            resumed = stored if resumes else None
            if for_agents := multi_agent_defaults(
                config, self.spaces, resumed, self._is_competitive, self._ranks
            ):
                config = self._validate(asked := asked | for_agents)
        agents = assigned_agents(config.policies, self.spaces.agents)
        trained = [own for name, own in agents.items() if config.policies[name].is_trained]
        trained = trained or [list(self.spaces.agents)]
        keys = self._with_defaults(asked, config, trained[0], inherited, stored, resumes)
        if len(config.policies) > 1:
            keys["policies"] = self._policy_keys(asked, self._validate(keys), inherited, origins, resumes)
        keys |= {"run_dir": self.run_dir, "vectorize": self._vectorize}
        keys["observation_keys"] = list(self._probe.observation_keys)
        if config.hindsight:  # a replay has the columns that its run started with
            is_kept = resumes and not config.hindsight_info
            keys["hindsight_info"] = stored.hindsight_info if stored and is_kept else self._hindsight_info
        if "record" in keys:  # write it under run_dir, so that it is recognised from any working directory
            keys["record"] = relocated(keys["record"], self.run_dir, self.run_dir)
        config = self._validate(keys)
        slots = sum(map(len, trained)) or 1
        total_slots = self_play_envs(config) or self._algorithm.total_envs(config.algorithm_settings)
        total_envs = math.ceil(total_slots / slots)
        actors = config.actors if "actors" in keys else self._default_actors()
        if "actors" not in keys and (slots > 1 or self._algorithm.is_learner_bound):
            actors = math.gcd(actors, total_envs)
        envs = config.envs_per_actor if "envs_per_actor" in keys else math.ceil(total_envs / actors)
        if self._suits_acting_on_a_gpu(config, actors):
            keys = {"actor_device": "auto"} | keys
        derived = self._algorithm.derived(config.algorithm_settings, actors * envs * slots)
        left_out = {name: value for name, value in derived.items() if keys[section].get(name) is None}
        config = self._validate(merged(keys, {"actors": actors, "envs_per_actor": envs, section: left_out}))
        checks.require_within_limits(config, self.spaces)
        return config

    def _policy_keys(
        self, asked: Tree, base: Config, inherited: Tree, origins: Mapping[str, Config], resumes: bool
    ) -> Tree:
        """The `policies` of `base`, with the defaults for each one's spaces."""
        agents = assigned_agents(base.policies, self.spaces.agents)
        shared = self._algorithm.derived(base.algorithm_settings, 1)
        # An origin's critic wins over the default, but not over the user's choice.
        default = {} if _CENTRAL in self._given.keys else {_CENTRAL: base.central_critic}

        def complete(name: str, own: Tree, origin: Config | None) -> Config:
            kept = dict(inherited)
            if origin and resumes and origin.algorithm == base.algorithm:
                settings = origin.plain()[self._algorithm.section]
                kept |= {key: settings[key] for key in inherited.keys() - shared.keys()}
            keys = self._with_defaults(
                default | own, self._validate(default | own), agents[name], kept, origin, resumes
            )
            return self._validate(keys)

        chosen = {key: value for key, value in asked.items() if key not in default}
        return completed_policies(chosen, base, origins, complete)

    def _with_defaults(
        self,
        asked: Tree,
        config: Config,
        agents: list[str],
        inherited: Tree,
        stored: Config | None,
        resumes: bool,
    ) -> Tree:
        """`asked`, with the defaults for the spaces of these `agents`. `config` is `asked`, validated."""
        probe = self._probe.of_agents(agents) if agents else self._probe
        if probe.simulator_envs and "actors" not in self._given.keys:  # each rank has a simulator
            config = config.model_copy(update={"actors": self._ranks})
        defaults, connectors = env_defaults(config, probe, stored)
        defaults = merged(defaults, sac_defaults(config, probe, defaults["network"]["encoder"]))
        defaults = merged(defaults, hindsight.hindsight_defaults(config))
        if count := probe.simulator_envs:
            defaults = simulator_defaults.added_to(defaults, config, count)
        if resumes and stored and stored.algorithm == config.algorithm:
            defaults = merged(defaults, stored_defaults(defaults, stored))
        keys = merged(merged(defaults, {self._algorithm.section: inherited}), asked)
        if connectors:
            keys["connectors"] = connectors
        if MASK in self._given.overridden:  # overriding action_mask lifts a stored config's refusal
            keys["refuse_late_mask"] = False
        return keys

    def _find_run_dir(self, as_read: Config) -> str:
        def has_changed(path: str) -> bool | None:
            return bool(self.changes(stored)) if (stored := provenance.stored_run(path)) else None

        default = _default_run_dir(_with_numbers_of(as_read, self._asked))
        chosen = provenance.choose_directory(default, self._asked.resume_changed, has_changed)
        if self._asked.resume_changed and not os.path.exists(chosen):
            log.warning(
                "resume_changed is set, but %s holds no run, so a new one starts. The default run_dir "
                "depends on the keys: to change those of a run, give its run_dir.",
                chosen,
            )
        return chosen

    def _validate(self, keys: Tree) -> Config:
        return validate(replace(self._given, keys=keys))

    def _suits_acting_on_a_gpu(self, config: Config, actors: int) -> bool:
        """A GPU helps with a few large batches of images. Each actor looks for one on its own host."""
        may_use_any_gpu = config.device in ("auto", "cuda") and not self._asked.deterministic
        return may_use_any_gpu and config.network.convolves and self._vectorize and actors <= _MAX_GPU_ACTORS

    def _default_actors(self) -> int:
        """Choose a power of two. It divides the default number of environments, so the batch never varies.

        A vector environment is quickest in one actor, and a deterministic run must not depend on the machine.
        """
        if self._vectorize or self._asked.deterministic:
            return self._min_actors
        return max(min(8, 1 << (usable_cores().bit_length() - 1)), self._min_actors)


def _needs_single(asked: Config) -> bool:
    return not asked.vectorize or bool(asked.env_workers) or ALGORITHMS[asked.algorithm].searches


def _require_own_recording(config: Config, stored: Config) -> None:
    """Refuse a `record` path in the directory that the run was moved from. Another run may be there now."""
    asked, own = (relocated(one.record, stored.run_dir, config.run_dir) for one in (config, stored))
    is_outside = relocated(config.record, config.run_dir, "") == config.record
    if is_outside and asked == own != stored.record:
        raise InputError(
            f"record is {config.record}, in the directory that this run has left. Set record={own}, where "
            "its recording is now."
        )


def _with_algorithm(given: UserConfig, name: str) -> UserConfig:
    return replace(given, keys={**given.keys, "algorithm": name})


def _with_matched_types(given: UserConfig, asked: Config) -> UserConfig:
    keys = dict(given.keys)
    if asked.env_args and (receiver := EnvSource.of(asked).receiver()):
        keys["env_args"] = match_types(keys["env_args"], receiver)
    if asked.network.has_own_encoder and asked.network.encoder_args:
        from distrl.networks.encoders import encoder_class  # imports torch, which is slow

        arguments = match_types(keys["network"]["encoder_args"], encoder_class(asked.network.encoder))
        keys["network"] = keys["network"] | {"encoder_args": arguments}
    return replace(given, keys=keys)


def _with_numbers_of(read: Config, asked: Config) -> Config:
    """Undo conversions to float, so that a 5 in YAML gives the same default `run_dir` as a 5 from Python."""

    def numbers(old: Tree, new: Tree) -> Tree:
        return {key: old[key] if type(one) is float else one for key, one in new.items()}

    network = asked.network
    if network.encoder_args:
        arguments = numbers(read.network.encoder_args, network.encoder_args)
        network = network.model_copy(update={"encoder_args": arguments})
    return asked.model_copy(update={"env_args": numbers(read.env_args, asked.env_args), "network": network})


def _with_exact_arguments(stored: Config, asked: Config) -> Config:
    """Version 1 stored tuples and arrays as lists, every key as text, and no registration."""

    def exact(old: Tree, new: Tree) -> Tree:
        is_alike = as_plain_json(old) == {key: as_plain_json(one) for key, one in new.items() if key != SPEC}
        return new if is_alike else old

    encoder_args = exact(stored.network.encoder_args, asked.network.encoder_args)
    network = stored.network.model_copy(update={"encoder_args": encoder_args})
    return stored.model_copy(update={"env_args": exact(stored.env_args, asked.env_args), "network": network})


def _default_run_dir(asked: Config) -> str:
    """A name that is the same for the same command, and differs for another experiment."""
    chosen = naming_keys(flattened(asked.model_dump(mode="json", exclude_unset=True)))
    env = asked.env
    if pickled_env := find_pickled_env(env):
        chosen["env"], env = pickled_env.fingerprint, env.removeprefix(SCRIPT_PREFIX).strip("<>")
    digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:6]
    env, algorithm = (re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:60] for name in (env, asked.algorithm))
    return os.path.join("runs", f"{env}-{algorithm}-{digest}")
