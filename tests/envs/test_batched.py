"""Batched simulators of each kind, from the adapter to the fragments of an actor."""

from contextlib import closing
from types import SimpleNamespace

import batched_envs
import gymnasium as gym
import numpy as np
import pytest
import torch
from batched_envs import LIMIT, true_lengths
from builders import resolve, rollout_of
from gymnasium.vector import AutoresetMode

import distrl
from distrl.actor.launcher import ActorOptions
from distrl.actor.loop import Actor
from distrl.core.episode_stats import RecentEpisodes
from distrl.core.errors import RunError
from distrl.datasets.opening import open_dataset
from distrl.envs.batched import BatchedSimulator
from distrl.envs.nested import leaves
from distrl.telemetry.catalog import ACTOR_METRICS
from distrl.telemetry.prometheus import Exporter

ENVS = 6
SMALL = (f"envs_per_actor={ENVS}", "ppo.rollout_length=14")
KINDS = {  # the keys, and whether the final observation is known
    "tensors": ("env=batched_envs:Tensors", True),
    "tensors, lost": ("env=batched_envs:Tensors env_args.final=false", False),
    "rsl_rl": ("env=batched_envs:Rsl", True),
    "rsl_rl 2": ("env=batched_envs:Rsl env_args.old=true", False),
    "isaac": ("env=batched_envs:isaac", True),
    "isaac, lost": ("env=batched_envs:isaac env_args.final=false", False),
    "mjlab": ("env=batched_envs:Mjlab", False),
    "mjlab, by hand": ("env=batched_envs:Mjlab env_args.auto_reset=false", True),
}


def collected(keys, *more):
    with closing(rollout_of(*keys.split(), *SMALL, "spread_episodes=false", *more)) as rollout:
        fragment = rollout.collect()
        return fragment, {name: total / count for name, (total, count) in rollout.info.drain().items()}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_the_steps_of_the_task(kind):
    keys, has_final = KINDS[kind]
    fragment, _ = collected(keys)
    lengths = true_lengths(ENVS)
    steps = np.arange(14)[:, None] % lengths  # [time, env]
    done = steps + 1 == lengths
    np.testing.assert_array_equal(fragment["obs"][:-1, :, 0], steps)
    np.testing.assert_array_equal(fragment["reward"], steps + 1)
    # The last environment falls at its time limit, which counts as a termination.
    np.testing.assert_array_equal(fragment["terminated"], done & (np.arange(ENVS) % 2 == 1))
    np.testing.assert_array_equal(fragment["truncated"], done & (np.arange(ENVS) % 2 == 0))
    np.testing.assert_array_equal(fragment["episode_length"], steps[done] + 1)
    np.testing.assert_array_equal(fragment["final_obs"][:, 0], steps[done] + has_final)
    sent = fragment["action"][..., 0].clip(-1, 1) if "Tensors" in keys else fragment["action"][..., 0]
    np.testing.assert_allclose(fragment["obs"][1:, :, 2][~done], sent[~done])
    assert fragment["valid"].all()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_gymnasium_vector_gives_the_episodes_of_its_single_environments(mode):
    fragment, _ = collected(
        f"env=batched_envs:synchronous env_args.mode={mode.value}", "ppo.rollout_length=60"
    )
    for column in range(ENVS):
        env = gym.make("CartPole-v1")
        observation, _ = env.reset(seed=7 + column)
        for time in np.flatnonzero(fragment["valid"][:, column]):
            np.testing.assert_array_equal(fragment["obs"][time, column], observation)
            observation, _, terminated, _, _ = env.step(fragment["action"][time, column].item())
            np.testing.assert_array_equal(fragment.following("obs")[time, column], observation)
            assert fragment["terminated"][time, column] == terminated
            observation = env.reset()[0] if terminated else observation
    assert fragment["terminated"].any(0).all()


def test_with_a_finite_horizon_a_time_limit_is_a_termination():
    fragment, _ = collected("env=batched_envs:isaac env_args.finite=true")
    assert fragment["terminated"][LIMIT - 1, 0] and not fragment["truncated"].any()


@pytest.mark.parametrize(
    ("kind", "means"),
    [
        ("rsl_rl", {"speed": (ENVS - 1) / 2, "level": 2.5}),
        ("isaac", {f"Episode_Reward/term_{i}": i for i in range(40)}),
        ("mjlab, by hand", {"Episode_Termination/count": 7}),
    ],
)
def test_the_log_becomes_metrics(kind, means):
    assert collected(KINDS[kind][0])[1] == means


def test_a_tensor_in_the_info_is_a_metric_and_a_reward_signal():
    fragment, means = collected("env=batched_envs:Tensors rewards.bonus.weight=1")
    np.testing.assert_array_equal(fragment["reward/bonus"], 2 * fragment["reward"])
    assert means == {"bonus": pytest.approx(2 * fragment["reward"].mean())}


class OldInfos(batched_envs.Tensors):
    def step(self, actions):
        *results, info = super().step(actions)
        ends = [{"won": 3.0} if done else None for done in self.fell | self.timed_out]
        return *results, info | {"final_info": np.array(ends, object)}


def test_final_infos_may_be_listed_as_before_gymnasium_1():
    fragment, means = collected(f"env={__name__}:OldInfos rewards.won.weight=1")
    np.testing.assert_array_equal(fragment["reward/won"], 3 * fragment.done)
    assert means["won"] == 3


class InTorch(gym.vector.VectorWrapper):
    """Gives tensors and takes only tensors, also for masks and final observations."""

    def reset(self, *, seed=None, options=None):
        options = options and {"reset_mask": options["reset_mask"].numpy()}
        return _tensors(self.env.reset(seed=seed, options=options))

    def step(self, actions):
        return _tensors(self.env.step(actions.numpy()))


def _tensors(value):
    if isinstance(value, dict):
        return {key: _tensors(one) for key, one in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_tensors, value))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [_tensors(one) for one in value]
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def taxis(num_envs, mode, in_torch):
    envs = batched_envs.synchronous(num_envs, mode, "ShortTaxi-v0")
    return InTorch(envs) if in_torch else envs


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("env", [f"{__name__}:taxis", "BothTaxis-v0"])
def test_tensors_give_the_same_fragment_as_arrays_with_masks_too(env, mode, monkeypatch):
    taxi = "gymnasium.envs.toy_text.taxi:TaxiEnv"
    for spec in (
        gym.envs.registration.EnvSpec("ShortTaxi-v0", taxi, max_episode_steps=5),
        gym.envs.registration.EnvSpec(
            "BothTaxis-v0", lambda **_: gym.make("ShortTaxi-v0"), vector_entry_point=taxis
        ),
    ):
        monkeypatch.setitem(gym.registry, spec.id, spec)
    keys = f"env={env} env_args.mode={mode.value}"
    (arrays, _), (tensors, _) = (collected(keys, f"env_args.in_torch={flag}") for flag in ("false", "true"))
    np.testing.assert_equal(tensors.arrays, arrays.arrays)
    assert not arrays["action_mask"].all() and arrays["truncated"].any()


@pytest.mark.parametrize("make", [batched_envs.Tensors, batched_envs.Rsl, batched_envs.Mjlab])
def test_the_adapter_neither_copies_nor_reads_the_simulators_tensors(make):
    with closing(BatchedSimulator(own := make(4, "meta"))) as simulator:
        assert simulator.device == torch.device("meta") and simulator.spread_episodes(0)
        simulator.reset(seed=1)
        observations, _, terminated, truncated, info = simulator.step(torch.zeros(4, 1, device="meta"))
    assert leaves(observations)[0] is own.state and not own.is_open
    assert terminated.dtype == truncated.dtype == torch.bool
    assert type(info.get("final_obs", observations)) is type(observations) in (dict, torch.Tensor)


def test_without_an_autoreset_mode_tensors_reset_in_the_same_step_and_arrays_in_the_next(caplog):
    tensors, arrays = batched_envs.Tensors(2), batched_envs.synchronous(2)
    tensors.metadata = arrays.metadata = {"render_fps": 3}
    for own, mode in ((arrays, AutoresetMode.NEXT_STEP), (tensors, AutoresetMode.SAME_STEP)):
        with closing(BatchedSimulator(own)) as simulator:
            assert simulator.metadata == {"render_fps": 3, "autoreset_mode": mode}
            assert ("autoreset_mode" in caplog.text) == (own is tensors)


def test_spreading_covers_each_environments_own_time_limit():
    own = batched_envs.Rsl(2000, "cpu")
    own.max_episode_length = torch.tensor([3, 10]).repeat(1000)
    with closing(BatchedSimulator(own)) as simulator:
        assert simulator.spread_episodes(0) and simulator.time_limit == 10
    assert [set(own.episode_length_buf[i::2].tolist()) for i in (0, 1)] == [set(range(3)), set(range(10))]


def test_a_simulator_that_cannot_be_reset_says_so():
    own = batched_envs.Rsl(2, "cpu")
    with closing(BatchedSimulator(own)) as simulator, pytest.raises(ValueError, match=r"Give it a reset\(\)"):
        own.advance = lambda actions: torch.zeros(2, dtype=torch.bool)  # it ignores its time limit
        simulator.step(torch.zeros(2, 1))
        simulator.reset()


def test_shortened_first_episodes_are_marked_and_left_out_of_the_mean():
    keys = ("env=batched_envs:Tensors", "env_args.falls=false", "envs_per_actor=40", "ppo.rollout_length=4")
    with closing(rollout_of(*keys)) as rollout:
        fragments = [rollout.collect() for _ in range(3)]
    first_ends = np.concatenate([one.done for one in fragments]).argmax(0)
    lengths = np.concatenate([one["episode_length"] for one in fragments])
    assert set(first_ends) == set(range(LIMIT)) and lengths.tolist() == [0] * 40 + [LIMIT] * 40
    recent = RecentEpisodes()
    *_, means = (recent.add(one, [0]) for one in fragments)
    assert means[:3] == (sum(range(LIMIT + 1)), LIMIT, 40)


def test_a_recorded_run_is_not_spread():
    fragment, _ = collected(
        "env=batched_envs:Tensors env_args.falls=false", "spread_episodes=true", "record=true"
    )
    assert set(fragment["episode_length"]) == {LIMIT}


def test_an_actor_keeps_its_simulator_for_the_next_learner_unless_that_wants_another():
    runs = [resolve("env=batched_envs:Tensors", f"envs_per_actor={envs}") for envs in (2, 2, 3)]
    before, options = len(batched_envs.built), ActorOptions("tcp://127.0.0.1:1", *[None] * 4, 1)
    with closing(Exporter(ACTOR_METRICS, "127.0.0.1", None)) as exporter:
        actor = Actor(options, exporter, lambda: None, False)
        with actor._simulator:
            for config, spaces in runs:
                with actor._open_rollout(config, spaces, SimpleNamespace(seat=0, first_seed=0)):
                    pass
    assert [one.num_envs for one in batched_envs.built[before:]] == [2, 3]


@pytest.mark.slow
def test_an_actor_process_trains_records_and_evaluates_on_a_scripts_simulator():
    def make(num_envs, device):
        return batched_envs.Mjlab(num_envs, device, auto_reset=False)

    def callback(row):
        open_meanwhile.extend(batched_envs.open_instances())

    before, open_meanwhile, lengths = len(batched_envs.built), [], true_lengths(4)
    keys = {"envs_per_actor": 4, "steps": 1500, "eval_every": 500, "eval_episodes": 4, "record": True}
    run = distrl.train(env=make, listen="tcp://127.0.0.1:0", callback=callback, **keys)
    assert run.summary["mean_return"] == run.summary["eval_return"] == (lengths * (lengths + 1) / 2).mean()
    assert len(batched_envs.built) == before + 1 and not open_meanwhile
    episodes = open_dataset(str(run.dir), {}, False, lambda _: None)
    assert episodes.lengths.max() == LIMIT


def test_a_simulator_whose_rows_are_not_its_environments_is_refused():
    with pytest.raises(RunError, match="a row for each of its 9 environments"):
        collected(f"env={__name__}:miscounted")
    assert not batched_envs.open_instances()


def miscounted():
    simulator = batched_envs.Tensors(4)
    simulator.num_envs = 9
    return simulator
