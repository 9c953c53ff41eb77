"""Checks that a config can run, before any process starts."""

import itertools
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from distrl.agent.layout import acts_in_lockstep, run_layout
from distrl.agent.opponents import find_opponent
from distrl.agent.random_play import random_play
from distrl.agent.random_steps import random_steps
from distrl.agent.scripted import scripted_player
from distrl.agent.search.lookahead import check_environment, require_bare_game
from distrl.agent.spec import AgentSpec
from distrl.algorithms import ALGORITHMS
from distrl.config.policies import policy_specs
from distrl.config.schema import Config
from distrl.core.errors import InputError, blame_environment, suggest
from distrl.core.imports import require_extra, require_numba
from distrl.core.spaces import Spaces
from distrl.core.specs import Array, Arrays
from distrl.envs.batch import EnvBatch, LoopBatch, SharedBatch
from distrl.envs.inspection import can_build_key, strings_in
from distrl.envs.opening import open_simulator
from distrl.envs.probe import Probe
from distrl.envs.reader import StepReader
from distrl.envs.seeding import seeded
from distrl.envs.source import EnvSource
from distrl.networks.shapes import dense_weights
from distrl.transport.address import Address
from distrl.transport.compression import find_codec
from distrl.transport.keys import LearnerKeys
from distrl.transport.wire import MAX_ARRAY_BYTES

MAX_BATCH_BYTES = 8 << 30
MAX_NETWORK_WEIGHTS = 200_000_000
_MAX_STEPS, _MAX_SECONDS = 1000, 3.0
_MAX_DEPTH = 8


def require_safe_listening(config: Config) -> None:
    if config.keys:
        LearnerKeys.read(config.keys)
    elif config.listen and not config.insecure and not Address.parse(config.listen).is_loopback:
        raise InputError(
            f"listen is {config.listen}, where whoever reaches the port could join the run. Make keys with "
            "`distrl keygen DIR` and set keys=DIR, or on a network that you trust set insecure=true."
        )


def require_installed(config: Config) -> None:
    find_codec(config.compression)
    if config.tensorboard:
        require_extra("tensorboard=true", "tensorboard", ["tensorboard"])
    if config.device not in ("auto", "cpu"):
        from distrl.compute.device import choose_device  # imports torch, which is slow

        choose_device(config.device)


def require_usable_workers(asked: Config, source: EnvSource) -> None:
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


def require_usable_simulator(asked: Config, num_envs: int, is_count_chosen: bool) -> None:
    """Refuse the keys that a batched simulator of `num_envs` environments cannot follow."""
    start = f"env '{asked.env}' is a batched simulator"
    if ALGORITHMS[asked.algorithm].searches:
        raise InputError(
            f"{start}, and {asked.algorithm} searches in single environments. Use algorithm=ppo."
        )
    if asked.env_workers:
        raise InputError(f"{start}, which steps all its environments itself. Remove env_workers.")
    if not asked.vectorize:
        raise InputError(f"{start}, and has no single form. Remove vectorize=false.")
    if is_count_chosen and asked.envs_per_actor != num_envs:
        fix = (
            "remove env_args.num_envs"
            if "num_envs" in asked.env_args
            else "let it take the argument num_envs"
        )
        raise InputError(
            f"{start} of {num_envs} environments, but envs_per_actor is {asked.envs_per_actor}. Set "
            f"envs_per_actor={num_envs}, or {fix}."
        )


def require_within_limits(config: Config, spaces: Spaces) -> None:
    for policy in policy_specs(config, spaces):
        if policy.settings.script:
            scripted_player(policy, np.random.default_rng(0))
        elif not policy.settings.frozen:
            _require_policy_within_limits(policy.config, policy.spaces)
    if not acts_in_lockstep(config, spaces):
        spec = run_layout(config, spaces).spec
        size = sum(array.nbytes for one in spec.policies.values() for array in one.step_arrays().values())
        if size > MAX_ARRAY_BYTES:
            raise InputError(
                f"A fragment of all policies would take {size / 2**30:,.1f} GiB; the limit is "
                f"{MAX_ARRAY_BYTES >> 30} GiB. Lower envs_per_actor."
            )


def _require_policy_within_limits(config: Config, spaces: Spaces) -> None:
    agent = AgentSpec(config, spaces, 1)  # one slot, so that nothing large is allocated before the check
    slots, demand = config.envs_per_actor * spaces.slots_per_env, agent.algorithm.demand()
    if spaces.takes_turns and agent.fragment_spec.ahead:
        raise InputError("With agents that take turns, a view cannot look ahead. Remove its positive shifts.")
    fragment_bytes = slots * sum(spec.nbytes for spec in agent.fragment_spec.step_arrays().values())
    input_bytes = sum(one.spec.nbytes for one in agent.views.inputs.training.values())
    batch_bytes = max(fragment_bytes, slots * demand.fragment_length * input_bytes) * demand.fragments
    for what, size, limit in (
        ("fragment", fragment_bytes, MAX_ARRAY_BYTES),
        ("batch", batch_bytes, MAX_BATCH_BYTES),
    ):
        if size > limit:
            raise InputError(
                f"A {what} would take {size / 2**30:,.1f} GiB; the limit is {limit >> 30} GiB. Lower "
                f"envs_per_actor, or the rollout length or batch size under {agent.algorithm.section}."
            )
    inputs, outputs = agent.views.inputs.acting, spaces.layout.size
    weights = max(dense_weights(config.network, inputs, outputs, is_critic) for is_critic in (False, True))
    if weights > MAX_NETWORK_WEIGHTS:
        raise InputError(
            f"The network would have {weights:,} weights; the limit is {MAX_NETWORK_WEIGHTS:,}. Lower "
            "network.hidden or critic_hidden, or the size of the observation."
        )


def require_known_signals(config: Config, probe: Probe) -> None:
    """Refuse a reward signal whose key the environment's info never has.

    A key that only a rare event brings is missing from the first infos, just like a misspelt one. But it must
    occur in the environment's code, so a key is refused only if it is neither there nor seen.
    """
    spaces, source = probe.spaces, EnvSource.of(config)
    trained = (one for one in policy_specs(config, spaces) if one.settings.is_trained)
    keys = {
        name: key for one in trained for name, key in AgentSpec(one.config, one.spaces, 1).signal_keys.items()
    }
    if not keys:
        return
    with seeded(0), blame_environment(config.env), ExitStack() as resources:
        opened = open_simulator(source, config.envs_per_actor, config.device)
        simulator = resources.enter_context(opened) if config.vectorize else None
        env = simulator.simulator if simulator else resources.enter_context(closing(source.single()))
        words = strings_in([env, source.vector_creator()])
        not_in_code = {key: column for column, key in keys.items() if not can_build_key(key, words)}
        seen: set[str] = set()
        if not_in_code and spaces.agents:
            seen = {
                key
                for _, steps in random_play(env, probe)
                for one in steps.values()
                for key in _keys(one.info)
            }
        elif not_in_code:
            reader = _KeyReader(config, spaces)
            batch = SharedBatch(simulator, reader, False) if simulator else LoopBatch([env], reader)
            seen = _keys_seen(batch, reader, spaces, simulator.num_envs if simulator else 1, not_in_code)
    for key in sorted(not_in_code.keys() - seen):
        hint = suggest(key, seen) or suggest(key, filter(str.isidentifier, words))
        raise InputError(
            f"rewards.{not_in_code[key].removeprefix('reward/')} names nothing: no connector makes it, the "
            f"first steps of '{config.env}' gave no info['{key}'], and its code does not mention that "
            f"key.{hint} If only a rare event brings it, let the other steps give it as 0."
        )


class _KeyReader(StepReader):
    """Collects the keys in each step's info. Nested keys are joined by dots."""

    def __init__(self, config: Config, spaces: Spaces) -> None:
        super().__init__(spaces, config.action_mask, {})
        self.seen: set[str] = set()

    def listed_signals(self, infos: Sequence[Any]) -> Arrays:
        self.seen.update(key for info in infos for key in _keys(info))
        return {}

    def batched_signals(self, info: Mapping[str, Any], done: Array) -> Arrays:
        return self.listed_signals([info, info.get("final_info")])


def _keys_seen(
    batch: EnvBatch, reader: _KeyReader, spaces: Spaces, slots: int, wanted: Collection[str]
) -> set[str]:
    """Take random legal actions until all `wanted` keys have appeared, and return the keys that did."""
    deadline = time.monotonic() + _MAX_SECONDS
    for _ in itertools.islice(random_steps(batch, spaces, slots), _MAX_STEPS):
        if reader.seen.issuperset(wanted) or time.monotonic() > deadline:
            break
    return reader.seen


def _keys(info: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(info, Mapping) and prefix.count(".") <= _MAX_DEPTH:
        for key, value in info.items():
            yield f"{prefix}{key}"
            yield from _keys(value, f"{prefix}{key}.")


def require_searchable_env(config: Config, spaces: Spaces) -> None:
    require_numba()
    source = EnvSource.of(config)
    with blame_environment(config.env):
        if spaces.is_game:
            with closing(source.single()) as env:
                require_bare_game(env)
        else:
            check_environment(config.env, AgentSpec(config, spaces, 1), source.single)


def require_known_opponent(config: Config, spaces: Spaces) -> None:
    if config.eval_opponent:
        if not spaces.has_several_players:
            raise InputError(
                f"env '{config.env}' is not a game of two players or more. Remove eval_opponent."
            )
        with blame_environment(config.env), closing(EnvSource.of(config).single()) as env:
            find_opponent(config.eval_opponent, env, spaces)
