"""Fills in what the user left out, from the environment, the machine and the run being resumed."""

import contextlib
import hashlib
import json
import math
import os
import re
from dataclasses import replace

from distrl.agent import provenance
from distrl.agent.code_digest import code_digest
from distrl.agent.defaults import suited_defaults
from distrl.agent.search.trial import try_search
from distrl.agent.signal_names import require_known_signals
from distrl.agent.spec import AgentSpec
from distrl.algorithms import ALGORITHMS
from distrl.checkpoint.file import Checkpoint
from distrl.config.lineage import kept_keys, origin_on_resuming
from distrl.config.record_path import carried
from distrl.config.schema import Config, experiment_keys, naming_keys
from distrl.config.sources import Tree, UserConfig, flattened, merged
from distrl.config.typed import fitted
from distrl.config.validation import validate
from distrl.core.arguments import loosened
from distrl.core.errors import InputError
from distrl.core.imports import require_extra
from distrl.core.machine import usable_cores
from distrl.core.printing import printable
from distrl.core.spaces import Spaces
from distrl.core.specs import MASK
from distrl.envs.probe import probe
from distrl.envs.recipe import MAIN, find_recipe
from distrl.envs.registration import SPEC
from distrl.envs.source import EnvSource
from distrl.networks.shapes import dense_weights
from distrl.transport.address import Address
from distrl.transport.compression import find_codec
from distrl.transport.keys import LearnerKeys
from distrl.transport.wire import MAX_ARRAY_BYTES

MAX_BATCH_BYTES = 8 << 30
MAX_NETWORK_WEIGHTS = 200_000_000
_MOST_GPU_ACTORS = 4  # each has a CUDA context of its own
_SEARCH = "alphazero"
_MOST_CHANGES, _MOST_LETTERS = 5, 80  # in a message; the letters are of one key or value


class Request:
    """What a user asked for, checked as far as it can be before anything starts."""

    def __init__(self, given: UserConfig, least_actors: int = 1) -> None:
        self._least_actors = 1 << (least_actors - 1).bit_length()
        # Only search can play a game, so a game need not name the algorithm, even beside its keys.
        is_implied = "algorithm" not in given.keys and ALGORITHMS[_SEARCH].section in given.keys
        asked = validate(_with_search(given) if is_implied else given)
        _require_guarded(asked)
        with contextlib.chdir(os.getcwd()):  # an environment that changes directory must not move run_dir
            self._as_read, given = asked, _with_fitted_arguments(given, asked)
            asked = validate(_with_search(given) if is_implied else given)
            source = EnvSource(asked.env, asked.env_args)
            self._probe = probe(source, asked.action_mask if MASK in given.keys else None)
        self.spaces = self._probe.spaces
        if self.spaces.is_game and not ALGORITHMS[asked.algorithm].searches:
            _require_no_other_algorithm(given, asked)
        self._given = given = _with_search(given) if self.spaces.is_game else given
        self._asked = asked = validate(given)
        self.code_digest = code_digest(asked, source)
        self.run_dir = os.path.expanduser(asked.run_dir) if "run_dir" in given.keys else self._own_run_dir()
        self._algorithm = ALGORITHMS[asked.algorithm]
        self._name = self._algorithm.section
        _require_fit_for_workers(asked, source)
        needs_singles = self._algorithm.searches or bool(asked.env_workers)
        self._vectorize = asked.vectorize and self._probe.has_vector_form and not needs_singles
        self._deterministic = asked.deterministic
        self.new_run = self._resolve({}, None, {})
        _require_installed(asked)
        if asked.eval_opponent and not self.spaces.is_game:
            raise InputError(f"env '{asked.env}' is not a game of two players. Remove eval_opponent.")
        if self._algorithm.searches:
            with contextlib.chdir(os.getcwd()):
                try_search(self.new_run, self.spaces)

    def require_startable(self) -> None:
        """The checks that a new run must pass, and that must not keep a stored one from resuming."""
        with contextlib.chdir(os.getcwd()):
            require_known_signals(self.new_run, self.spaces)

    def resumed(self, stored: Config, stored_spaces: Spaces) -> Config:
        """Refuses a config that is another experiment than the `stored` one."""
        inherited = {}
        if stored.algorithm == self._asked.algorithm:
            names = self._algorithm.derived(stored.algorithm_settings, 1)
            inherited = {name: getattr(stored.algorithm_settings, name) for name in names}
        if stored.env.startswith(MAIN) and not self._asked.env.startswith(MAIN):  # it has moved to a module
            stored = stored.model_copy(update={"env": self._asked.env})
        if stored.version == 1:
            stored = _with_exact_arguments(stored, self._asked)
        kept = kept_keys(stored) if stored.init_from and stored.algorithm == self._asked.algorithm else {}
        config = self._resolve(inherited, stored if stored.env == self._asked.env else None, kept)
        before, now = (experiment_keys(flattened(one.plain())) for one in (stored, config))
        changes = [
            _change(key, str(before.get(key, "not set")), str(now.get(key, "not set")))
            for key in before | now
            if before.get(key) != now.get(key)
        ]
        if not changes and not stored_spaces.fit(self.spaces):
            changes = [f"the environment's spaces have changed: it had {stored_spaces}, now {self.spaces}"]
        if (more := len(changes) - _MOST_CHANGES) > 0:
            changes[_MOST_CHANGES:] = [f"and {more:,} more"]
        if changes:
            raise InputError(
                f"{self.run_dir} holds a different experiment: {'; '.join(changes)}. Choose another run_dir, "
                f"or resume that one with `distrl train {os.path.join(self.run_dir, 'config.yaml')}`."
            )
        _require_own_recording(config, stored)
        return config.model_copy(update={"init_from": origin_on_resuming(config, stored)})

    def changes(self, stored: Checkpoint) -> list[str]:
        """Those that its keys do not show."""
        return provenance.changes(self._asked, self.code_digest, stored)

    def following(self, old: Config) -> Config:
        """For a new run that starts from the weights of the `old` one, which has the same algorithm."""
        can_keep_mask = old.action_mask in ("none", *self._probe.mask_sources)
        return self._resolve({}, old if can_keep_mask else None, kept_keys(old))

    def _resolve(self, inherited: Tree, stored: Config | None, kept: Tree) -> Config:
        """`kept` keys count as the user's, unless they set them."""
        sections = (self._name, "network")
        asked = {
            key: value for key, value in self._given.keys.items() if value is not None or key not in sections
        }
        asked = merged(kept, asked)
        suited, connectors = suited_defaults(
            self._validate(asked) if kept else self._asked, self._probe, stored
        )
        keys: Tree = merged(merged(suited, {self._name: inherited}), asked) | {
            "run_dir": self.run_dir,
            "vectorize": self._vectorize,
        }
        if "record" in keys:  # stored so that it is seen to lie in the run, from any working directory
            keys["record"] = carried(keys["record"], self.run_dir, self.run_dir)
        if connectors:
            keys["connectors"] = connectors
        if MASK in self._given.overridden:  # a run's own config says to refuse, and this is the remedy
            keys["refuse_late_mask"] = False
        config = self._validate(keys)
        slots = self.spaces.slots_per_env
        total_envs = math.ceil(self._algorithm.total_envs(config.algorithm_settings) / slots)
        actors = config.actors if "actors" in keys else self._default_actors()
        if "actors" not in keys and (slots > 1 or self._algorithm.is_learner_bound):
            actors = math.gcd(actors, total_envs)
        envs = config.envs_per_actor if "envs_per_actor" in keys else math.ceil(total_envs / actors)
        if self._suits_acting_on_a_gpu(config, actors):
            keys = {"actor_device": "auto"} | keys
        derived = self._algorithm.derived(config.algorithm_settings, actors * envs * slots)
        left_out = {name: value for name, value in derived.items() if keys[self._name].get(name) is None}
        config = self._validate(
            merged(keys, {"actors": actors, "envs_per_actor": envs, self._name: left_out})
        )
        _require_within_limits(config, self.spaces)
        return config

    def _own_run_dir(self) -> str:
        def has_changed(path: str) -> bool | None:
            return bool(self.changes(stored)) if (stored := provenance.stored_run(path)) else None

        return provenance.own_directory(
            _default_run_dir(_with_numbers_of(self._as_read, self._asked)),
            self._asked.resume_changed,
            has_changed,
        )

    def _validate(self, keys: Tree) -> Config:
        return validate(replace(self._given, keys=keys))

    def _suits_acting_on_a_gpu(self, config: Config, actors: int) -> bool:
        """It pays for a few large batches of images. Each actor looks for a GPU on its own host."""
        may_use_any_gpu = config.device in ("auto", "cuda") and not self._deterministic
        return may_use_any_gpu and config.network.convolves and self._vectorize and actors <= _MOST_GPU_ACTORS

    def _default_actors(self) -> int:
        """A power of two divides the default number of environments, so the batch is the same everywhere.

        A vector form is quickest in one piece, and a run that must repeat cannot depend on the machine.
        """
        if self._vectorize or self._deterministic:
            return self._least_actors
        return max(min(8, 1 << (usable_cores().bit_length() - 1)), self._least_actors)


def _change(key: str, before: str, now: str) -> str:
    """Of long values, the part where they begin to differ."""
    is_long = max(len(before), len(now)) > _MOST_LETTERS
    alike = len(os.path.commonprefix([before, now]))  # noqa: RUF071, since these are no paths
    start = max(0, alike - _MOST_LETTERS // 2) if is_long else 0
    return f"{_excerpt(key, 0)} was {_excerpt(before, start)}, now {_excerpt(now, start)}"


def _excerpt(text: str, start: int) -> str:
    end = start + _MOST_LETTERS
    return "..." * (start > 0) + printable(text[start:end]) + "..." * (end < len(text))


def _require_own_recording(config: Config, stored: Config) -> None:
    """A repeated command still names the place that the run has left, and another run may be there now."""
    asked, own = (carried(one.record, stored.run_dir, config.run_dir) for one in (config, stored))
    is_outside = carried(config.record, config.run_dir, "") == config.record
    if is_outside and asked == own != stored.record:
        raise InputError(
            f"record is {config.record}, in the directory that this run has left. Set record={own}, where "
            "its recording is now."
        )


def _with_search(given: UserConfig) -> UserConfig:
    return replace(given, keys={**given.keys, "algorithm": _SEARCH})


def _with_fitted_arguments(given: UserConfig, asked: Config) -> UserConfig:
    keys = dict(given.keys)
    if asked.env_args and (receiver := EnvSource(asked.env, asked.env_args).receiver()):
        keys["env_args"] = fitted(keys["env_args"], receiver)
    if asked.network.has_own_encoder and asked.network.encoder_args:
        from distrl.networks.own_encoder import encoder_class  # imports torch, which is slow

        arguments = fitted(keys["network"]["encoder_args"], encoder_class(asked.network.encoder))
        keys["network"] = keys["network"] | {"encoder_args": arguments}
    return replace(given, keys=keys)


def _with_numbers_of(read: Config, asked: Config) -> Config:
    """A 5 that has become 5.0 names the same directory as a 5 from Python."""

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
        is_alike = loosened(old) == {key: loosened(one) for key, one in new.items() if key != SPEC}
        return new if is_alike else old

    encoder_args = exact(stored.network.encoder_args, asked.network.encoder_args)
    network = stored.network.model_copy(update={"encoder_args": encoder_args})
    return stored.model_copy(update={"env_args": exact(stored.env_args, asked.env_args), "network": network})


def _require_no_other_algorithm(given: UserConfig, asked: Config) -> None:
    if given.keys.keys() & {"algorithm", ALGORITHMS[asked.algorithm].section}:
        raise InputError(
            f"env '{asked.env}' is a game of two players, which {asked.algorithm} cannot learn. Set "
            f"algorithm={_SEARCH}."
        )


def _require_fit_for_workers(asked: Config, source: EnvSource) -> None:
    if asked.env_workers and ALGORITHMS[asked.algorithm].searches:
        raise InputError(
            f"{asked.algorithm} searches through the actor's own environments, so they cannot be in workers. "
            "Remove env_workers, and raise actors."
        )
    if asked.env_workers and source.is_simulator:
        raise InputError(
            f"env '{asked.env}' is stepped by its own threads. Remove env_workers; env_args.num_threads sets "
            "their number."
        )


def _default_run_dir(asked: Config) -> str:
    """The same command finds its run again, and another experiment gets a directory of its own."""
    chosen = naming_keys(flattened(asked.model_dump(mode="json", exclude_unset=True)))
    env = asked.env
    if recipe := find_recipe(env):
        chosen["env"], env = recipe.fingerprint, env.removeprefix(MAIN).strip("<>")
    digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:6]
    env, algorithm = (re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:60] for name in (env, asked.algorithm))
    return os.path.join("runs", f"{env}-{algorithm}-{digest}")


def _require_guarded(config: Config) -> None:
    if config.keys:
        LearnerKeys.read(config.keys)
    elif config.listen and not config.insecure and not Address.parse(config.listen).is_loopback:
        raise InputError(
            f"listen is {config.listen}, where whoever reaches the port could join the run. Make keys with "
            "`distrl keygen DIR` and set keys=DIR, or on a network that you trust set insecure=true."
        )


def _require_installed(config: Config) -> None:
    find_codec(config.compression)
    if config.tensorboard:
        require_extra("tensorboard=true", "tensorboard", ["tensorboard"])
    if config.device not in ("auto", "cpu"):
        from distrl.compute.device import choose_device  # imports torch, which is slow

        choose_device(config.device)


def _require_within_limits(config: Config, spaces: Spaces) -> None:
    agent = AgentSpec(config, spaces, 1)  # one slot, so that nothing large is allocated before the check
    slots, demand = config.envs_per_actor * spaces.slots_per_env, agent.algorithm.demand()
    fragment_bytes = slots * sum(spec.nbytes for spec in agent.fragment_spec.step_arrays().values())
    seen_bytes = (
        slots * demand.fragment_length * sum(one.spec.nbytes for one in agent.views.inputs.training.values())
    )
    batch_bytes = max(fragment_bytes, seen_bytes) * demand.fragments
    for what, size, limit in (
        ("fragment", fragment_bytes, MAX_ARRAY_BYTES),
        ("batch", batch_bytes, MAX_BATCH_BYTES),
    ):
        if size > limit:
            raise InputError(
                f"A {what} would take {size / 2**30:,.1f} GiB; the limit is {limit >> 30} GiB. Lower "
                f"envs_per_actor, or the rollout length or batch size under {agent.algorithm.section}."
            )
    if (
        weights := dense_weights(config.network, agent.views.inputs.acting, spaces.layout.size)
    ) > MAX_NETWORK_WEIGHTS:
        raise InputError(
            f"The network would have {weights:,} weights; the limit is {MAX_NETWORK_WEIGHTS:,}. Lower "
            "network.hidden, or the size of the observation."
        )
