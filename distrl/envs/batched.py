"""Gives every kind of batched simulator the interface of a Gymnasium `VectorEnv`.

The kinds are a `VectorEnv` in NumPy or torch, rsl_rl's `VecEnv`, and the environments of Isaac Lab and mjlab.
None of those libraries is imported: each is recognised by its attributes.
"""

import inspect
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from distrl.core.arrays import is_tensor
from distrl.core.errors import InputError
from distrl.envs.nested import device_of, leaves, map_leaves, to_device, to_numpy
from distrl.envs.results import StepError, batched_flags, checked_reset

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

Info = dict[str, Any]
Step = tuple[Any, Any, Any, Any, Info]

_MAX_WRAPPERS = 64


def is_batched(env: Any) -> bool:
    """Whether an object that `env` has returned is a batched simulator."""
    # This looks at every user's environment, whose `__getattr__` may do anything.
    is_marked = any(inspect.getattr_static(layer, "is_vector_env", False) is True for layer in _layers(env))
    return is_marked or isinstance(env, VectorEnv) or _is_rsl_rl(env)


def is_batched_class(kind: Any) -> bool:
    if not isinstance(kind, type):
        return False
    has_rsl_rl_methods = all(hasattr(kind, name) for name in ("get_observations", "step"))
    has_rsl_rl_methods &= not hasattr(kind, "reset")
    is_known = any(base.__module__.startswith("rsl_rl.env") for base in kind.__mro__) or has_rsl_rl_methods
    return is_known or issubclass(kind, VectorEnv) or getattr(kind, "is_vector_env", False) is True


class BatchedSimulator(VectorEnv):
    """A user's simulator as a vector environment. Making one resets the simulator.

    `reset` and `step` take and give the simulator's own arrays or tensors [env, ...], which it may reuse.
    They copy nothing and read nothing back from the device. No episode is both terminated and truncated.

    With same-step resets, `info["final_obs"]` is absent, or a batch like the observation whose rows count
    where an episode has ended, or a list or object array with an item for each environment. With resets
    disabled, call `reset(options={"reset_mask": done})`. `info["log"]` holds statistics of the whole batch.
    """

    device: "torch.device | None"  # None for NumPy

    def __init__(self, simulator: Any) -> None:
        self.simulator, self.layers = simulator, list(_layers(simulator))
        self.evaluations = 0  # each has left the environments in states that training knows nothing of
        self._observations: Any = None  # the latest
        self._env: Any = _RslRlEnv(simulator) if _is_rsl_rl(simulator) else simulator
        self._is_gymnasium = isinstance(simulator, VectorEnv)
        config = _attribute(simulator, "cfg")
        self._ends_at_time_limit = getattr(config, "is_finite_horizon", False) is True
        has_ids = self._env is simulator and not self._is_gymnasium
        self._resets_by_ids = has_ids and getattr(config, "auto_reset", True) is False
        self.num_envs = int(self._required("num_envs"))
        observations, _ = self.reset()
        self.device = device_of(observations)
        arrays = (leaf for leaf in leaves(observations) if not isinstance(leaf, str))  # text comes as a tuple
        if any(np.shape(leaf)[:1] != (self.num_envs,) for leaf in arrays):
            raise StepError(
                f"its observations should have a row for each of its {self.num_envs} environments"
            )
        self._set_spaces(observations)
        self.render_mode = _attribute(simulator, "render_mode")
        metadata = dict(_attribute(simulator, "metadata") or {})
        self.metadata = metadata | {"autoreset_mode": self._autoreset_mode(metadata.get("autoreset_mode"))}

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        if self._resets_by_ids and options and "reset_mask" in options:
            # mjlab takes indices. Finding them waits for the device, as each of its own steps does.
            if not len(indices := options["reset_mask"].nonzero()[:, 0]):
                return self._observations, {}
            result = self._env.reset(env_ids=indices)
        else:
            result = self._env.reset(seed=seed, **({"options": options} if options else {}))
        observations, info = checked_reset(result)
        self._observations = _plain(observations)
        return self._observations, dict(info)

    def step(self, actions: Any) -> Step:
        result = self._env.step(actions[:, None] if self._takes_a_column else actions)
        if not (isinstance(result, tuple) and len(result) == 5):
            raise StepError("step() must return (observation, reward, terminated, truncated, info)")
        observations, reward, terminated, truncated, info = result
        self._observations = _plain(observations)
        terminated, truncated = self._flags(terminated, "terminated"), self._flags(truncated, "truncated")
        if self._ends_at_time_limit:
            terminated = terminated | truncated
        reward = reward.reshape(-1) if is_tensor(reward) else np.ravel(reward)
        return self._observations, reward, terminated, truncated & ~terminated, self._with_final(dict(info))

    def spread_episodes(self, seed: int) -> bool:
        """Puts each environment at a random step of its time limit. False if the simulator has no way to."""
        if (clock := _episode_clock(self.simulator)) is None:
            return False
        steps, limit = clock
        fractions = np.random.default_rng([seed, 4]).integers(1 << 16, size=self.num_envs) / (1 << 16)
        steps[...] = to_device(fractions.astype(np.float32), device_of(steps)) * limit // 1
        if isinstance(self._env, _RslRlEnv):
            self._env.is_new = False
        return True

    @property
    def time_limit(self) -> int | None:
        """The longest episode, in steps, if the simulator declares one."""
        limit = _attribute(self.simulator, "max_episode_length")
        if limit is None:
            return getattr(_attribute(self.simulator, "spec"), "max_episode_steps", None)
        return int(np.ceil(np.max(to_numpy(limit))))

    def render(self) -> Any:
        """Returns one picture: of the first environment, if the simulator draws each."""
        pictures = to_numpy(self._required("render")())
        return pictures[0] if isinstance(pictures, tuple | list) or np.ndim(pictures) == 4 else pictures

    def close_extras(self, **kwargs: Any) -> None:
        close_simulator(self.simulator)

    def _required(self, name: str) -> Any:
        if (found := _attribute(self.simulator, name)) is None:
            raise InputError(f"The simulator {type(self.simulator).__name__} has no {name}. Give it one.")
        return found

    def _set_spaces(self, observations: Any) -> None:
        if self._is_gymnasium:
            self.single_observation_space = self._required("single_observation_space")
        else:
            declared = _attribute(self.simulator, "single_observation_space")
            self.single_observation_space = _observed_space(observations, declared)
        if isinstance(self._env, _RslRlEnv):
            # The wrappers of Isaac Lab and mjlab write their `clip_actions`, often 100, into the space of the
            # environment inside. That is no range to scale a policy's actions to.
            actions = getattr(self.simulator, "single_action_space", None)
            actions = actions or gym.spaces.Box(-np.inf, np.inf, (int(self.simulator.num_actions),))
        else:
            actions = self._required("single_action_space")
        if not isinstance(actions, gym.Space) and hasattr(actions, "low"):  # mjlab has its own Box
            low, high = (np.full(actions.shape, one, actions.dtype) for one in (actions.low, actions.high))
            actions = gym.spaces.Box(low, high, dtype=actions.dtype)
        self.single_action_space = actions
        # Isaac Lab's DirectRLEnv holds a discrete action as [env, 1].
        held = () if self._is_gymnasium else getattr(_attribute(self.simulator, "actions"), "shape", ())
        self._takes_a_column = isinstance(actions, gym.spaces.Discrete) and len(held) == 2

    def _autoreset_mode(self, declared: Any) -> AutoresetMode:
        if self._resets_by_ids:
            return AutoresetMode.DISABLED
        if declared is not None:
            return AutoresetMode(declared)
        if not self._is_gymnasium:
            return AutoresetMode.SAME_STEP
        is_converted = any(type(layer).__name__.endswith("ToTorch") for layer in self.layers)
        if self.device is None or is_converted:
            return AutoresetMode.NEXT_STEP  # Gymnasium's default
        log.warning(
            "%s has no metadata['autoreset_mode']. Like most simulators in torch, it is taken to reset in "
            "the step that ends an episode. Set that key to say what it does.",
            type(self.simulator).__name__,
        )
        return AutoresetMode.SAME_STEP

    def _flags(self, values: Any, name: str) -> Any:
        if is_tensor(values):
            return values.bool().reshape(self.num_envs)
        return to_device(batched_flags(values, self.num_envs, name), self.device)

    def _with_final(self, info: Info) -> Info:
        """Isaac Lab leaves an old `final_obs` in place, but renews it in each step where it counts."""
        if is_listed(info.get("final_info")):  # as before Gymnasium 1.0
            listed, info["final_info"] = info["final_info"], {}
            for row, one in enumerate(listed):
                self._add_info(info["final_info"], one or {}, row)
        final = info.pop("final_obs", info.pop("final_observation", None))  # its name before Gymnasium 1.1
        if final is None or not (is_listed(final) or _nesting(final) == _nesting(self._observations)):
            return info
        return info | {"final_obs": _plain(final)}


def is_listed(final_obs: Any) -> bool:
    """Whether `info["final_obs"]` has an item for each environment, and is not a batch."""
    return isinstance(final_obs, list) or (isinstance(final_obs, np.ndarray) and final_obs.dtype == object)


def close_simulator(simulator: Any) -> None:
    if close := _attribute(simulator, "close"):  # rsl_rl's interface has none
        close()


class _RslRlEnv:
    """Gives rsl_rl's `VecEnv` the `reset` and `step` of Gymnasium."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.is_new = True  # its episodes are as its constructor has started them

    def reset(self, seed: int | None = None) -> tuple[Any, Info]:
        env = self._env
        if seed is not None and callable(getattr(env, "seed", None)):
            env.seed(seed)
        if hasattr(env, "reset"):
            env.reset()
        elif not self.is_new:
            return self._run_out_of_time(), {}
        found = env.get_observations()
        return _grouped(*found) if isinstance(found, tuple) else found, {}

    def step(self, actions: Any) -> Step:
        self.is_new = False
        result = self._env.step(actions)
        if not (isinstance(result, tuple) and len(result) == 4):
            raise StepError(
                "with rsl_rl's interface, step() must return (observations, rewards, dones, extras)"
            )
        observations, reward, dones, extras = result
        done = dones.reshape(-1) != 0
        # Some simulators renew their time-outs only in a step that ends an episode.
        truncated = done & (extras["time_outs"].reshape(-1) != 0 if "time_outs" in extras else False)
        info = {key: one for key, one in extras.items() if key not in ("observations", "time_outs", "images")}
        if "episode" in info:  # the older name
            info["log"] = info.pop("episode")
        return _grouped(observations, extras), reward, done & ~truncated, truncated, info

    def _run_out_of_time(self) -> Any:
        """The interface has no reset, but an environment that reaches its time limit starts again."""
        if clock := _episode_clock(self._env):
            steps, limit = clock
            steps[...] = limit
            actions = np.zeros((self._env.num_envs, self._env.num_actions), np.float32)
            observations, _, terminated, truncated, _ = self.step(to_device(actions, device_of(steps)))
            if getattr(steps, "is_meta", False) or (terminated | truncated).all():
                return observations
        raise StepError(
            "it has no reset(), and setting episode_length_buf to max_episode_length does not end its "
            "episodes. Give it a reset() that starts every environment again"
        )


def _is_rsl_rl(env: Any) -> bool:
    if isinstance(env, gym.Env | VectorEnv) or hasattr(type(env), "is_vector_env"):
        return False  # it may have the same members, but its `step` is Gymnasium's
    return all(hasattr(env, name) for name in ("get_observations", "step", "num_envs", "num_actions"))


def _grouped(observations: Any, extras: Info) -> Any:
    """rsl_rl 2 gives the policy's observation alone, and the other groups in the extras."""
    if hasattr(observations, "items") or not (groups := extras.get("observations", {})).keys() - {"policy"}:
        return observations
    return {**groups, "policy": observations}


def _layers(env: Any) -> Iterator[Any]:
    """Yields an environment's wrappers from the outside in, and then the environment itself."""
    for _ in range(_MAX_WRAPPERS):
        yield env
        is_wrapper = isinstance(env, gym.Wrapper | gym.vector.VectorWrapper) or _is_rsl_rl(env)
        if not is_wrapper or (env := getattr(env, "env", None)) is None:
            return


def _attribute(env: Any, name: str) -> Any:
    """Returns None if no layer has it. Gymnasium's wrappers do not pass attributes on."""
    return next((found for layer in _layers(env) if (found := getattr(layer, name, None)) is not None), None)


def _episode_clock(env: Any) -> tuple[Any, Any] | None:
    """Returns the steps [env] of the episodes so far, and their limit: one number, or one for each."""
    steps, limit = _attribute(env, "episode_length_buf"), _attribute(env, "max_episode_length")
    if steps is None or limit is None:
        return None
    return steps, limit if np.isscalar(limit) else to_device(limit, device_of(steps))


def _plain(nested: Any) -> Any:
    return map_leaves(lambda leaf: leaf, nested)


def _nesting(nested: Any) -> Any:
    return map_leaves(lambda leaf: None, nested)


def _observed_space(observations: Any, declared: Any) -> gym.Space[Any]:
    """Returns the space of one row. What is `declared` counts only where it agrees with the observations.

    rsl_rl declares nothing, mjlab has classes of its own, and an Isaac Lab task may give other groups.
    """
    inner: Any = getattr(declared, "spaces", None)
    if isinstance(observations, dict):
        known = inner if isinstance(inner, dict) else {}
        return gym.spaces.Dict(
            {key: _observed_space(one, known.get(key)) for key, one in observations.items()}
        )
    if isinstance(observations, tuple):
        parts = inner if isinstance(inner, tuple) else (None,) * len(observations)
        return gym.spaces.Tuple(map(_observed_space, observations, parts))
    shape, is_bytes = tuple(observations.shape[1:]), str(observations.dtype).endswith("uint8")
    if (
        isinstance(declared, gym.Space)
        and declared.shape == shape
        and (declared.dtype == np.uint8) >= is_bytes
    ):
        return declared
    return gym.spaces.Box(0, 255, shape, np.uint8) if is_bytes else gym.spaces.Box(-np.inf, np.inf, shape)
