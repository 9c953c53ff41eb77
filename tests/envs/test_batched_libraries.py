"""The real mjlab and rsl_rl, where they are installed."""

from contextlib import closing

import batched_envs
import numpy as np
import pytest
from builders import model_and_collector

from distrl.evaluation.episodes import evaluate

pytestmark = pytest.mark.slow


def cartpole(num_envs, device, form):
    import mjlab.tasks.registry
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.rl import RslRlVecEnvWrapper

    cfg = mjlab.tasks.registry.load_env_cfg("Mjlab-Cartpole-Balance")
    cfg.scene.num_envs, cfg.auto_reset = num_envs, form != "by_hand"
    cfg.episode_length_s = 3.5 * cfg.decimation * cfg.sim.mujoco.timestep  # it is rounded up
    env = ManagerBasedRlEnv(cfg, device)
    return RslRlVecEnvWrapper(env, clip_actions=100) if form == "wrapped" else env


@pytest.mark.parametrize("form", ["plain", "by_hand", "wrapped"])
def test_mjlab_is_stepped_spread_and_evaluated(form):
    pytest.importorskip("mjlab")
    keys = f"env={__name__}:cartpole", f"env_args.form={form}", "envs_per_actor=8", "ppo.rollout_length=8"
    model, rollout = model_and_collector(*keys, "device=cpu")
    with closing(rollout):
        fragment, checkpoint = rollout.collect(), model.policy_snapshot()
        result = evaluate(checkpoint, 10, 0, False, None)
    assert fragment["episode_length"].tolist() == [0] * 8 + [4] * 8 and not fragment["terminated"].any()
    assert len(set(fragment.done.argmax(0))) > 1 and "Episode_Termination/time_out" in rollout.info.drain()
    is_lost = np.array_equal(fragment["final_obs"], fragment["obs"][:-1][fragment.done])
    assert is_lost == (form != "by_hand") and checkpoint.spaces.action.high == (None,)
    assert (result.mean_length, result.capped_episodes) == (4, 0)


def with_tensordicts(num_envs, device):
    from rsl_rl.env import VecEnv
    from tensordict import TensorDict

    class Real(batched_envs.Rsl, VecEnv):
        def get_observations(self):
            return TensorDict(self.groups(), [num_envs])

        def step(self, actions):
            _, reward, done, extras = super().step(actions)
            extras["final_obs"] = TensorDict(dict(extras["final_obs"].items()), [num_envs])
            return self.get_observations(), reward, done, extras

    return Real(num_envs, device)


def test_a_subclass_of_rsl_rls_own_class_gives_what_its_stand_in_does():
    pytest.importorskip("rsl_rl")
    fragments = []
    for env in (f"{__name__}:with_tensordicts", "batched_envs:Rsl"):
        _, rollout = model_and_collector(f"env={env}", "envs_per_actor=4", "device=cpu")
        with closing(rollout):
            fragments.append(rollout.collect().arrays)
    np.testing.assert_equal(*fragments)
